"""The store of rankings, and the page on which people give them."""
