"""Triton kernels and their launch code. Internal to liger-dist: it knows nothing of autograd, models or engines."""

from liger_dist_kernels import cache

cache.choose_folder()
