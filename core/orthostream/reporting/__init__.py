"""From a stream's state to what users read."""
