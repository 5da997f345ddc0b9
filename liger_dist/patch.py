"""A package that the pickles of older releases name."""

from liger_dist import _old_pickles  # noqa: F401
