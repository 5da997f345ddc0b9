"""Compare `liger_dist.compat` with an installed Liger Kernel: names, the order of arguments, and defaults.

python -m scripts.liger_names
"""

import inspect
import pkgutil
import sys
from collections.abc import Iterator
from importlib import import_module
from typing import Any

PACKAGES = "transformers", "transformers.experimental", "chunked_loss"
# Liger's base classes and tools, its patch of transformers' globals, and an adapter for a package apart.
INTERNAL = {"fsdp", "moe", "model", "fused_linear_distillation", "fused_linear_ppo", "fused_linear_preference"}
INTERNAL |= {"fused_linear_unpaired_preference", "apply_liger_llama4_rope_full"}
PREFIXES = "liger", "autoliger", "apply_liger", "triton_", "crossentropyoutput"


def paths() -> Iterator[str]:
    for package in PACKAGES:
        yield package
        found = pkgutil.iter_modules(import_module(f"liger_kernel.{package}").__path__)
        yield from (f"{package}.{it.name}" for it in found if it.name not in INTERNAL)


def public(module: Any) -> list[str]:
    """What a package exports, and what a module defines."""
    names = [name for name in vars(module) if name.lower().startswith(PREFIXES) and name not in INTERNAL]
    if module.__name__.endswith(".functional"):
        return [name for name in names if not name.startswith("Liger")]
    if not hasattr(module, "__path__"):
        names = [name for name in names if getattr(vars(module)[name], "__module__", None) == module.__name__]
    return sorted({*names, *getattr(module, "__all__", ())})


def arguments(function: Any, defaults: bool) -> list[str]:
    function = getattr(function, "apply", function)
    owner = getattr(function, "__self__", None) if function.__name__ == "apply" else None
    found = inspect.signature(function if owner is None else owner.forward).parameters.values()
    named = [
        it for it in found if it.name not in ("self", "ctx") and it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)
    ]
    return [f"{it.name}={it.default!r}" if defaults and it.default is not it.empty else it.name for it in named]


def differences(name: str, theirs: Any, ours: Any) -> Iterator[str]:
    pairs = [(theirs, ours)]
    if inspect.isclass(theirs) and not hasattr(theirs, "backward"):
        methods = ("from_pretrained", "from_config") if name.startswith("Auto") else ("__init__", "forward")
        pairs = [(getattr(theirs, it), getattr(ours, it)) for it in methods if hasattr(theirs, it)]
    for right, found in pairs:
        # Every flag of a model type is on here, also where Liger has no kernel for it.
        expected, actual = (arguments(it, not name.startswith("apply_")) for it in (right, found))
        # A default where Liger has none breaks no call.
        if len(expected) != len(actual) or any(
            a not in (b, b.split("=")[0]) for a, b in zip(expected, actual, strict=True)
        ):
            yield f"Liger has ({', '.join(expected)}), and we have ({', '.join(actual)})"


def main() -> None:
    if "liger_dist" in getattr(import_module("liger_kernel.transformers").LigerRMSNorm, "__module__", ""):
        sys.exit("`liger_kernel` is liger-dist's stand-in here; install liger-kernel")
    faults, count = [], 0
    for path in dict.fromkeys(paths()):
        try:
            theirs = import_module(f"liger_kernel.{path}")
        except ImportError as error:
            if path != "transformers.trainer":  # which looks for a class that TRL has since moved
                faults.append(f"{path}: Liger's own does not import here ({error})")
            continue
        try:
            ours = import_module(f"liger_dist.compat.{path}")
        except ImportError:
            faults.append(f"{path}: missing")
            continue
        for name in public(theirs):
            count += 1
            found = (
                differences(name, getattr(theirs, name), getattr(ours, name)) if hasattr(ours, name) else ["missing"]
            )
            faults += [f"{path}.{name}: {fault}" for fault in found]
    theirs, ours = import_module("liger_kernel.ops"), import_module("liger_dist.compat.ops")
    functions = [name for name in vars(theirs) if name.startswith("Liger") and name.endswith("Function")]
    count += len(functions)
    faults += [f"ops.{name}: missing" for name in functions if not hasattr(ours, name)]
    print(*faults, f"{count} names compared, {len(faults)} differences", sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
