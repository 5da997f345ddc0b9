"""Put a forward of ours on one module instance, and decide whether it may run."""
