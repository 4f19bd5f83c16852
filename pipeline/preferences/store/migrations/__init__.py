"""All that knows of the store's earlier formats."""
