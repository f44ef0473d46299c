"""Reading, hashing and renaming the tensors in a checkpoint's files."""
