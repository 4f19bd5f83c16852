"""One frozen model with its adapters: loading, the fast paths, their self-check, and memory."""
