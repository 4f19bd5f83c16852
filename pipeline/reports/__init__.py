"""Statistics, plots and the report page."""
