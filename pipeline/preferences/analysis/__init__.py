"""Agreement and other statistics of a store."""
