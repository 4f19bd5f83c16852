"""A training stage, from its inputs to its result."""
