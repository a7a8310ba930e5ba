"""Site files: what one cluster offers and allows."""
