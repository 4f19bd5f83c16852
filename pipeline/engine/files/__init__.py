"""A model on disk: finding it, reading its weights, and saving it."""
