"""Array helpers that know nothing of statistics."""
