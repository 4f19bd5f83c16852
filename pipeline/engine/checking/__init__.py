"""The self-check, which holds every fast path to the stock model."""
