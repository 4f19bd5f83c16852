"""The training loop, checkpoints and losses."""
