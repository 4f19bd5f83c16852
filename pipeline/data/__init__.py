"""Groups, and how files become groups. Imports no torch."""
