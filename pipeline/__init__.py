"""Each command of `align` as a function that takes the same settings by keyword. __init__.pyi has their types."""

from pipeline.api import FUNCTIONS
from pipeline.errors import UserError

globals().update(FUNCTIONS)
__all__ = ["UserError"]
__all__ += FUNCTIONS
