"""Python runs this in each process that the tests start. Collecting garbage is a quarter of a rank's start and exit."""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
