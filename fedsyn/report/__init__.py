"""Finished runs as a page, tables and figures."""
