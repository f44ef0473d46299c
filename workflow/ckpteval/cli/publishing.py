"""The subcommand that sends results to trackers."""
