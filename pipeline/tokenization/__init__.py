"""From messages to tokens: the renderer, templates, examples and their cache."""
