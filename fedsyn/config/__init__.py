"""The experiment config: its types, and how it is loaded."""
