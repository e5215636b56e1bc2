"""The `fedsyn` command."""
