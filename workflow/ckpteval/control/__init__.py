"""The controller: one loop that looks, holds, plans, starts jobs and publishes."""
