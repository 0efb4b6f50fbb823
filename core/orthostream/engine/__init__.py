"""A stream's state, and the refits that keep its nuisances up to date."""
