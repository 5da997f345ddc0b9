"""`apply` and `remove`: walk the model, install, undo."""
