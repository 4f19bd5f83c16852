"""The page on which people rank."""
