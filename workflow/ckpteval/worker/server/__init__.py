"""Generation through an inference server that the job starts, for `model.server`."""
