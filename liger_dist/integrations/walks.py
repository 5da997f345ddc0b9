"""Spare a trainer the walks over all modules that it repeats in every step.

Trainer walks to set the modules' mode and to count their parameters. With LoRA each walk is 4% of the host's time.
Here it is repeated only after a change, which loops in C look for. PEFT walks before each reference's forward.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import repeat
from operator import attrgetter, call, contains
from typing import Any

from torch import Tensor, nn

from liger_dist._home import home
from liger_dist._internals.modules import outline_of_modules, weights_in
from liger_dist._internals.trainers import has_peft_status, is_adapter_layer
from liger_dist._shadow import shadowed

_SET_ONLY_THE_MODE = "torch.nn.modules.module", "transformers.modeling_utils"


class _Tree:
    def __init__(self, model: nn.Module) -> None:
        self._modules = [*map(weakref.ref, model.modules())]
        self._children = [*outline_of_modules(map(vars, model.modules()))]
        self.models = [weakref.ref(it) for it in model.modules() if hasattr(type(it), "use_kernels")]
        self.adapters = [weakref.ref(it) for it in model.modules() if is_adapter_layer(it)]
        self.count: tuple[list[object], int] = [], 0  # what the count of parameters depends on, and that count

    def modules(self) -> list[Any] | None:
        """None if they are no longer all, and only, the model's."""
        modules = [*map(call, self._modules)]
        return modules if None not in modules and [*outline_of_modules(map(vars, modules))] == self._children else None


_trees = weakref.WeakKeyDictionary[nn.Module, _Tree]()


def _walked(model: nn.Module) -> tuple[_Tree, list[Any]]:
    if (tree := _trees.get(model)) is None or (modules := tree.modules()) is None:
        tree, modules = _Tree(model), [*model.modules()]
        _trees[model] = tree
    return tree, modules


def remembered_count(model: nn.Module, count_anew: Callable[..., int], **options: bool) -> int:
    """`count_anew(**options)`, which is called again only once the modules or their weights' sizes have changed."""
    tree, modules = _walked(model)
    if tree.count[0] != (outline := [options, *map(Tensor.numel, weights_in(map(vars, modules)))]):
        tree.count = outline, count_anew(**options)
    return tree.count[1]


@contextmanager
def without_needless_train(model: nn.Module) -> Iterator[None]:
    """The first `model.train()` inside is left out, if it would change nothing as the model is now."""

    def train(mode: bool = True) -> nn.Module:
        stack.close()
        return model if mode else model.train(mode)

    with ExitStack() as stack:
        if _is_training(*_walked(model)):
            stack.enter_context(shadowed(model, "train", train))
        yield


@contextmanager
def with_quick_adapter_switch(model: nn.Module) -> Iterator[None]:
    """Inside, PEFT's `disable_adapter` does not describe every layer only to learn that all adapters are enabled."""
    if not has_peft_status(model):
        yield
        return
    peft_model: Any = model
    stock_switch, stock_status = peft_model.disable_adapter, peft_model.get_model_status

    def status() -> object:
        layers: list[Any] = [*map(call, _walked(model)[0].adapters)]
        return _AllEnabled(stock_status) if layers and not any(it.disable_adapters for it in layers) else stock_status()

    @contextmanager
    def disable_adapter() -> Iterator[None]:
        with ExitStack() as stack:
            with shadowed(model, "get_model_status", status):
                stack.enter_context(stock_switch())
            yield

    with shadowed(model, "disable_adapter", disable_adapter):
        yield


class _AllEnabled:
    """A model's status. Its other fields are computed if a release of PEFT asks for them."""

    enabled = True

    def __init__(self, compute: Callable[[], object]) -> None:
        self._compute = compute

    def __getattr__(self, name: str) -> object:
        return getattr(self._compute(), name)


def _is_training(tree: _Tree, modules: list[Any]) -> bool:
    # A compiled module has no mode of its own among its attributes, and gives that of the module inside.
    if not all(map(attrgetter("training"), modules)) or any(map(contains, map(vars, modules), repeat("train"))):
        return False
    plain = all(home(it) in _SET_ONLY_THE_MODE for it in {kind.train for kind in set[Any](map(type, modules))})
    return plain and all(_has_its_kernels(it()) for it in tree.models)


def _has_its_kernels(model: Any) -> bool:
    """A model of transformers' chooses its hub kernels in `train`."""
    return not model.use_kernels or str(getattr(model, "kernels_mode", None)) == "Mode.TRAINING"
