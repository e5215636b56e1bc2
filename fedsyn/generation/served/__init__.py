"""Generators that run in a server of their own, reached over HTTP."""
