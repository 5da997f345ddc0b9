"""Compile the kernels for cards that are not here, through their own launch code.

python -m tests.ops.offline [--whole] CARD ...

It prints a line of JSON for each launch. The cards must be of one maker. Machine code takes most of the time, so
without `--whole` most kernels stop once their shared memory has been laid out: see `_needs_machine_code`.
"""

import json
import re
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton._C import libtriton
from triton.backends.compiler import GPUTarget

from liger_dist.ops import _dispatch
from tests.ops.launches import CASES, FOR_THE_SMALLEST

# The shared memory that one block may take, from NVIDIA's and AMD's tables.
SHARED_KIB = {"sm75": 64, "sm80": 163, "sm86": 99, "sm89": 99, "sm90": 227, "sm100": 227, "sm120": 99, "gfx942": 64}

_folder, _lowered = tempfile.TemporaryDirectory(), set()


def pretend(card, whole=False):
    """From now on, a launch on the CPU compiles for this card and runs nothing. Each is noted in the list returned."""
    amd, launches = card.startswith("gfx"), []
    target = GPUTarget("hip", card, 64) if amd else GPUTarget("cuda", int(card[2:]), 32)
    torch.version.hip = "7.0" if amd else None  # which the kernels read as they are imported
    torch.cuda.get_device_capability = lambda device: (9, 4) if amd else divmod(target.arch, 10)
    _dispatch.os = mock.Mock(environ={"TRITON_INTERPRET": "1"})  # for the ops alone, which then take their kernels
    driver = mock.Mock(get_current_device=lambda: card, get_current_target=lambda: target)
    driver.utils.get_device_properties.return_value = {"max_shared_mem": SHARED_KIB[card] * 1024}
    triton.runtime.driver.set_active(driver)
    runtime, limits = _dispatch.kernels("runtime"), _dispatch.kernels("card")
    runtime._DIRECT = False
    for forget in (runtime._fitted.clear, limits.generation.cache_clear, limits.shared_memory.cache_clear):
        forget()

    def compile_only(source, target, options):
        needs = _needs(source, target, options, whole)
        noted = {"card": card, "kernel": f"{source.fn.fn.__module__}.{source.name}", **needs}
        launches.append(noted)  # it gets no grid if the launch code goes on to smaller settings
        return SimpleNamespace(
            metadata=SimpleNamespace(**needs),
            run=lambda *arguments: noted.update(grid=arguments[:3]),
            launch_metadata=lambda *arguments: None,
            function=None,
            packed_metadata=None,
        )

    triton.compiler.compile = compile_only
    return launches


def _needs(source, target, options, whole):
    """What the kernel takes of the card."""
    if not (whole or source.fn.is_gluon()):
        backend, stages = triton.compiler.make_backend(target), {}
        parsed, metadata = backend.parse_options(dict(options)), dict(options)
        backend.add_stages(stages, parsed, source.language)
        module = stages["ttir"](_front_end(source, target, backend, parsed), metadata)
        if not _needs_machine_code(source, target, module):
            module = _lay_out(stages["ttgir"](module, metadata), stages["llir"], target, metadata)
            return {
                "shared": module.get_int_attr("ttg.shared"),
                "tensor_memory": module.get_int_attr("ttg.tensor_memory_size") or 0,
                "threads": parsed.num_warps * target.warp_size,
            }
    built = triton.compile(source, target, options)
    return {
        "shared": built.metadata.shared,
        "tensor_memory": getattr(built.metadata, "tmem_size", None) or 0,
        "threads": built.metadata.num_warps * target.warp_size,
        "instructions": built.asm["sass"].count(";") if source.fn.is_gluon() else None,  # 3.6 lists at most 4096
    }


def _front_end(source, target, backend, options):
    """Triton's own IR, which all of a maker's cards share."""
    context, path = libtriton.ir.context(), Path(_folder.name, f"{source.hash()}.ttir")
    libtriton.ir.load_dialects(context)
    backend.load_dialects(context)
    if not path.exists():
        code = backend.get_codegen_implementation(options), backend.get_module_map()
        path.write_text(source.make_ir(target, options, *code, context).str_nodebug())
    module = libtriton.ir.parse_mlir_module(str(path), context)
    module.context = context
    return module


def _needs_machine_code(source, target, module):
    """Only the last steps refuse an instruction that a card lacks. So a kernel with assembly, products or atomics takes
    them once for each maker's oldest card, in its first case."""
    special = re.search(r"tt\.(elementwise_inline_asm|extern_elementwise|dot|atomic)", module.str_nodebug())
    if not special or target.arch not in (75, "gfx942") or source.fn in _lowered:
        return False
    _lowered.add(source.fn)
    return True


def _lay_out(module, lower, target, metadata):
    """Run the lowering to LLVM up to the conversion itself."""

    def stop(passes, *arguments):
        passes.run(module, "lay out")
        raise StopIteration

    maker = libtriton.amd if target.backend == "hip" else libtriton.nvidia
    with mock.patch.object(maker.passes.ttgpuir, "add_to_llvmir", stop), suppress(StopIteration):
        lower(module, metadata)
    return module


if __name__ == "__main__":
    for card in (word for word in sys.argv[1:] if word != "--whole"):
        launches = pretend(card, whole := "--whole" in sys.argv)
        every = whole or SHARED_KIB[card] == min(SHARED_KIB.values())
        for name, case in (CASES | FOR_THE_SMALLEST if every else CASES).items():
            print(card, name, file=sys.stderr)
            case()
            for launch in launches:
                print(json.dumps({"case": name, **launch}))
            launches.clear()
