"""Run as a script: compile for Hopper each kernel that the benchmark's cases launch, with no GPU.

The arguments are words, of which a kernel's name must hold one.
"""

import sys

from benchmarks.compat import OURS, Call
from benchmarks.compat_cases import CASES, Maker
from liger_dist_kernels import hopper, runtime
from tests.ops.offline import pretend

if __name__ == "__main__":
    launches, launch = pretend("sm90"), runtime.launch

    def chosen(kernel, *args, **keywords):
        if any(word in f"{kernel.fn.__module__}.{kernel.__name__}" for word in sys.argv[1:]):
            launch(kernel, *args, **keywords)

    runtime.launch = chosen  # before any kernel's module imports it
    hopper.fits = lambda *operands: False
    for case in CASES:
        # Rows as wide as the real ones, but for the cases that multiply by a large weight.
        light = (
            case in ("Sparsemax", "Softmax wide", "PolyNorm", "attn_res", "CETVD") or "Norm" in case or "mhc_" in case
        )
        sizes = {"width": 4096, "vocabulary": 20000} if light else {"width": 64, "vocabulary": 8192}
        Call(case, Maker(OURS, "cpu", length=16, **sizes))()
    for each in launches:
        print(each["kernel"], each["shared"])
