"""What scores or compares responses: reward models, functions and chat models."""
