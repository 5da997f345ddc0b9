"""Learn what a module computes, by probing and tracing. Nothing here changes a model."""
