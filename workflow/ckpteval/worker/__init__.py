"""What runs in a job: one warm process that evaluates a pack of checkpoints."""
