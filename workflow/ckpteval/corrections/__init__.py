"""Finding the stored results that a fault of an earlier release made wrong."""
