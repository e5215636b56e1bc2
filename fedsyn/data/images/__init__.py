"""Image tasks: where their pictures come from, and how they are decoded."""
