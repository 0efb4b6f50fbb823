"""The embedded store: one SQLite file, which any number of processes on one machine can share."""
