"""Streams in memory: each process folds the store's log into its own copies, and appends to change them."""
