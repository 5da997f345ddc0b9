"""Act on each of transformers' models as soon as it is built."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torch import nn

from liger_dist._imports import when_imported
from liger_dist._internals.transformers import FROM_CONFIG

_actions: list[Callable[[nn.Module], bool]] = []
_loading: ContextVar[list[nn.Module] | None] = ContextVar("loading", default=None)


def when_built(action: Callable[[nn.Module], bool]) -> None:
    """`action` says whether it has dealt with a model, and so with the models inside it."""
    if not _actions:
        when_imported("transformers.modeling_utils", lambda module: _watch(module.PreTrainedModel))
    _actions.extend([action] * (action not in _actions))


def _watch(base: Any) -> None:
    """Every constructor ends in `post_init`. A loader goes on after that, to quantise or shard, so we wait for it."""
    post_init = base.post_init

    @functools.wraps(post_init)
    def finish_and_act(model: nn.Module) -> None:
        post_init(model)
        if (waiting := _loading.get()) is not None:
            waiting.append(model)
        else:
            _act([model])

    base.post_init = finish_and_act
    for load in (base.from_pretrained, *filter(None, [FROM_CONFIG.value])):
        setattr(base, load.__name__, classmethod(_then_acting(load.__func__)))


def _then_acting(load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def load_and_act(*args: Any, **kwargs: Any) -> Any:
        if _loading.get() is not None:
            return load(*args, **kwargs)
        built: list[nn.Module] = []
        token = _loading.set(built)
        try:
            result = load(*args, **kwargs)
        finally:
            _loading.reset(token)
        _act(built)
        return result

    return load_and_act


def _act(models: list[nn.Module]) -> None:
    """A model is finished after its parts."""
    for action in _actions:
        covered: set[nn.Module] = set()
        for model in reversed(models):
            if model not in covered and action(model):
                covered.update(model.modules())
