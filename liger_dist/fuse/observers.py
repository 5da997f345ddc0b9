"""Check that a module's call runs only what its weightless clone has run in a dry run, and that nobody watches it."""

from collections.abc import Iterator

from torch import nn

from liger_dist._internals.modules import CALL, children, only_autocasts, unwrapped
from liger_dist.patches.fused import check_no_hook, check_own_code
from liger_dist.patches.patch import Fusion, patches
from liger_dist.report import Declined


def along(module: nn.Module, path: str) -> Iterator[nn.Module]:
    """Each module on the way as it is now, with the wrappers of engines."""
    for name in filter(None, path.split(".")):
        yield (module := children(module)[name])
        while unwrapped(module) is not module:
            yield (module := next(iter(children(module).values())))


def check_uncompiled(module: nn.Module) -> None:
    if vars(module).get(CALL.uses) is not None:
        raise Declined(f"a {type(module).__name__} is compiled", "drop torch.compile")


def check_unobserved(module: nn.Module, fusion: Fusion) -> None:
    check_uncompiled(module)
    if not hasattr(type(module), "config_class"):
        return check_own_code([module], fusion)
    check_no_hook(module)
    if "forward" in vars(module) and not any(vars(module)["forward"] == patch.entry for patch in patches(module)):
        raise Declined(f"something has replaced the forward of {type(module).__name__}", "undo that")
    return check_forward(module)


def check_forward(model: nn.Module) -> None:
    """Beneath our patches it must run the forward of its class, which is the one that the dry run has."""
    ours = [patch for patch in patches(model) if patch.slot == "forward"]
    found = ours[0].previous if ours else None
    if found is not None and not (getattr(found, "calls_stock", False) or only_autocasts(model, found)):
        raise Declined(f"something had replaced the forward of {type(model).__name__} before `apply`", "undo that")
