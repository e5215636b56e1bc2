"""Batching, objectives, the trainer and metrics."""
