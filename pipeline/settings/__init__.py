"""One typed model per command. Flags, YAML keys, help and the Python calls all come from these."""
