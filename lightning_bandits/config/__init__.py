"""Settings, and the YAML files and class paths that give them."""
