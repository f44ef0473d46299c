"""Publishing results to experiment trackers."""
