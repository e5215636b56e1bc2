"""Text classifiers and their tokens."""
