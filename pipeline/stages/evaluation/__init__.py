"""`align eval`: compare models with a baseline, or audit a reward model."""
