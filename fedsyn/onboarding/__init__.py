"""The commands for getting started: `init`, `preview`, `check` and `keys`."""
