"""The subcommands that answer questions about the results."""
