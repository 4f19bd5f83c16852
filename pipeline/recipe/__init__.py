"""`align run`: an ordered list of named stages, checked as a whole and then run."""
