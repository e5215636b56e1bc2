"""A run's plan, its folder, and what is made from its result."""
