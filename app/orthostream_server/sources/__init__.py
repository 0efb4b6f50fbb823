"""Sources: a product's events are logged once, archived, and projected into each stream that reads them."""
