"""From the file, the environment and the flags to the settings that the core obeys."""
