"""Estimates, intervals and tests, for training and evaluation alike."""
