"""LoRA adapters on a loaded model, and the fast paths that serve them."""
