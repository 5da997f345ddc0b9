"""The activation levels: what a layer keeps for backward, where, and at what cost."""
