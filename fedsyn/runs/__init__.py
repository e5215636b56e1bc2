"""A run: its plan, its folder, its progress and what is made of its result."""
