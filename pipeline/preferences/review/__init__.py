"""The lead's view, on the server and in a notebook."""
