"""Run as a script: compile for Hopper each rare kernel that the benchmark's cases launch, with no GPU."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from benchmarks.compat import OURS, Call
from benchmarks.compat_cases import CASES, Maker
from liger_dist.ops import _dispatch
from liger_dist.ops._rare import ternary
from liger_dist_kernels import hopper

seen = set()


def compile_only(kernel, *args, grid, warmup, **keywords):
    """Specialised as a launch would be: on None, on 1, and on multiples of 16."""
    named = dict(zip(kernel.arg_names, args, strict=False))
    options = {name: keywords.pop(name) for name in ("num_warps", "num_stages") if name in keywords}
    free = {it.name for it in kernel.params if not it.do_not_specialize}
    integers = {name: arg for name, arg in named.items() if type(arg) is int and name in free}
    constants = keywords | {name: arg for name, arg in named.items() if arg is None or integers.get(name) == 1}
    signature = {name: "constexpr" if name in constants else mangle_type(named[name]) for name in kernel.arg_names}
    aligned = [name for name, arg in named.items() if isinstance(arg, torch.Tensor) or integers.get(name, 1) % 16 == 0]
    attributes = {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in aligned}
    name = f"{kernel.fn.__module__}.{kernel.__name__}"
    if (key := (name, str(signature), str(constants))) not in seen and any(word in name for word in sys.argv[1:]):
        seen.add(key)
        compiled = triton.compile(
            ASTSource(kernel, signature, constants, attributes), GPUTarget("cuda", 90, 32), options
        )
        print(name, compiled.metadata.shared, flush=True)


if __name__ == "__main__":
    JITFunction.run, hopper.fits = compile_only, lambda *operands: False
    _dispatch.runs_kernels = ternary.runs_kernels = lambda x: True
    for case in CASES:
        # Rows as wide as the real ones, but for the cases that multiply by a large weight.
        light = (
            case in ("Sparsemax", "Softmax wide", "PolyNorm", "attn_res", "CETVD") or "Norm" in case or "mhc_" in case
        )
        sizes = {"width": 4096, "vocabulary": 20000} if light else {"width": 64, "vocabulary": 8192}
        Call(case, Maker(OURS, "cpu", length=16, **sizes))()
