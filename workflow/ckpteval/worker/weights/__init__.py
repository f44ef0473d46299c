"""From a checkpoint's files to tensors under the names that a model has."""
