"""A product's whole event stream, projected to the rows of each stream that reads it."""
