"""Prompts, the generator's back ends and its reward training."""
