"""Image networks, their augmentation, and the classifier that wraps one."""
