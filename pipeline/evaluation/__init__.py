"""Comparing models, auditing rewards, and the report."""
