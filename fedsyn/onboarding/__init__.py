"""From a file to a first config, and a look at what its prompts give."""
