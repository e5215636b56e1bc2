"""Attacks on a run, to see how much of its rows it gives away."""
