"""The blocks that a layer runs as, one kind to a file, and the plan that puts them in order."""
