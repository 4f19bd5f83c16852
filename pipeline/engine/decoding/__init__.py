"""Extending sequences a token at a time."""
