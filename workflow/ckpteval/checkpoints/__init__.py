"""Which checkpoints there are and have been, what goes into each, and keeping them."""
