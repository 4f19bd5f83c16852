"""A model's work on a prompt, as RL, watching, `sample`, `eval` and `chat` all get it."""
