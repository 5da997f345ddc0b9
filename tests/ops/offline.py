"""Run as a script: compile the Gluon kernels for Hopper from their real arguments, with no GPU."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.jit import mangle_type

from liger_dist_kernels import exp_gemm, glu_gemm


def compiled(kernel, *args, num_warps, maxnreg, **constants):
    named = dict(zip(kernel.arg_names, args, strict=False))
    constants |= {name: None for name, arg in named.items() if arg is None}
    signature = {name: "constexpr" if name in constants else mangle_type(named[name]) for name in kernel.arg_names}
    options = {"num_warps": num_warps, "maxnreg": maxnreg}
    return triton.compile(GluonASTSource(kernel, signature, constants), GPUTarget("cuda", 90, 32), options)


def launch(kernel, grid, *args, **keywords):
    if kernel.is_gluon():
        built = compiled(kernel, *args, **keywords)
        print(kernel.__name__, built.metadata.shared, built.asm["sass"].count(";"))  # Triton 3.6 lists at most 4096


if __name__ == "__main__":
    exp_gemm.launch = glu_gemm.launch = launch
    x = torch.ones(72, 72, dtype=torch.bfloat16)
    exp_gemm.rows(x, x, x[0], x[0].long(), x[0].float(), x, scale=1.0, softcap=30.0)
    glu_gemm.project(x, (x, x), (x, x), x, "silu")
    glu_gemm.project(x, (x, x), (), x, "silu", (x, x, x))
    glu_gemm.carry_back(x, x, 1.0, (), (x, x), (x, x, x), "silu")
    glu_gemm.carry_back(x, x, 1.0, (), (x, x), (x, x, x), "gelu_tanh")
    glu_gemm.carry_back(x, x, 0.5, (x, x), (x, x), (x, x, None), "gelu_tanh")
    glu_gemm.carry_back(x, x, 1.0, (x, x), (x, x), (x, x, x), "silu", (8, 2**62, 2**30))
