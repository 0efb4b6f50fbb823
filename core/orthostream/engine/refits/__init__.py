"""Refits: each is a pure function of the seed and the rows before it."""
