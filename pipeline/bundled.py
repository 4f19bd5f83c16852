"""The checkout's recipes, starter data and notebooks, of which a wheel carries a copy."""

from pathlib import Path

COPY = Path(__file__).with_name("checkout")
ROOT = COPY if COPY.is_dir() else Path(__file__).parents[1]
