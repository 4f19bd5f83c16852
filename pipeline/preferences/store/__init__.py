"""Items and votes in a database."""
