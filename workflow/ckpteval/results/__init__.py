"""From stored results to tables, statistics, the report and the trackers."""
