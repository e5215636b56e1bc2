"""Loading and decoding the images of image tasks."""
