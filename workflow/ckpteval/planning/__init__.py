"""Pure functions that decide what to evaluate, what to hold and how to divide the work."""
