"""A report in words, tables, plots and files. Its records are in outputs/report.py, where exports read them too."""
