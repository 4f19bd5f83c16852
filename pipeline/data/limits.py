"""Limits on one row. They lie far above real data, and bound what a broken file can cost."""

ROW_CHARACTERS = 8_000_000
NESTING = 100
RESPONSES = 64
MESSAGES = 2_000
PYTHON_ITEMS = 100_000  # in a cell that holds a Python literal, whose syntax tree is far larger than its text
WORKBOOK_BYTES = 500_000_000  # unpacked; a workbook's strings are held in memory

ROW_TOO_LARGE = f"the row is larger than the limit of {ROW_CHARACTERS:,} characters. Split or remove it"
ROW_TOO_DEEP = f"the row is nested deeper than the limit of {NESTING} levels. Flatten or remove it"
