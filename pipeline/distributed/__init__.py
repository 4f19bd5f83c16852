"""Several processes: joining them, dealing out work, and sharding a model."""
