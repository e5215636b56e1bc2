"""Generators that run in a separate server and are reached over HTTP."""
