"""Membership inference attacks that give an empirical lower bound on a run's ε."""
