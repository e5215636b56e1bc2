"""Classifiers, embedders and fine-tuning methods."""
