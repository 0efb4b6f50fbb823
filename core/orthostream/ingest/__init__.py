"""From accepted events to observations: repeats are dropped, and a unit's events are rolled up into one row."""
