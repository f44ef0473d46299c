"""Small real trainings, to try the pipeline on."""
