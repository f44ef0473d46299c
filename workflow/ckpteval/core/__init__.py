"""What the controller and the worker share: settings, records and the store."""
