"""Decide whether tokens with equal ids are equal in all that the layers get, so that one may run for the others.

The gradient of them all then reaches that one alone. So the code before the layers must make each token's inputs from
its own id and position and those before it, and nobody may see the gradients of single tokens there. The tokens of
images are compared by their embeddings, which serves only while the tower that makes them gets no gradient.
"""

import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from liger_dist._internals.autograd import tensors_in
from liger_dist._internals.modules import foreign_hook, may_change_modules
from liger_dist._types import Kwargs
from liger_dist.engines.live import weights_of
from liger_dist.fuse.dry_run import _DryRun
from liger_dist.fuse.layer import LayerPatch
from liger_dist.fuse.sample_batch import REAL, form_of, media_in
from liger_dist.layers.attention.documents import FLASH_BOUNDS
from liger_dist.layers.call import CallForm
from liger_dist.patches.patch import Patch
from liger_dist.report import Declined
from liger_dist.state.guard import Guard
from liger_dist.tokens.prefixes import TokenKeys, hashes

_NO_KEYS = "attention_mask", "labels", "shift_labels", *FLASH_BOUNDS
_ALIKE = 3  # tokens at the start of a dry run's rows
_last_keys = weakref.WeakKeyDictionary[Patch, TokenKeys]()  # of each model's last call with full rows and no mask


class Embedding:
    """The call in which the ids become the layers' inputs. It is that of the trunk, or of a model round it."""

    def __init__(self, patch: Patch, arguments: Kwargs, of_trunk: Kwargs, shape: tuple[int, int]) -> None:
        self.patch, self._arguments, self._media = patch, arguments, media_in(arguments)
        self._per_token, merged = _keys_in(arguments, shape), dict[str, Tensor]()
        embedded = of_trunk.get("inputs_embeds")
        if self._media and type(embedded) is Tensor and (*embedded.shape[:-1],) == shape and embedded.shape[2] % 2 == 0:
            merged = {f"the trunk's {name}": it for name, it in _keys_in(of_trunk, shape).items()}
            merged["inputs_embeds"] = hashes(embedded)
        self.keys, self._compares_media = TokenKeys(self._per_token | merged, shape), bool(merged)

    @classmethod
    def of(cls, patch: Patch, arguments: Kwargs, of_trunk: Kwargs, shape: tuple[int, int]) -> "Embedding | None":
        """None if that call has no ids, or if a user captures it as a CUDA graph, which other ids will replay."""
        if not _is_key(arguments.get("input_ids"), shape) or arguments.get("inputs_embeds") is not None:
            return None
        is_captured = arguments["input_ids"].is_cuda and torch.cuda.is_current_stream_capturing()
        return None if is_captured else cls(patch, arguments, of_trunk, shape)

    @cached_property
    def rows_share(self) -> bool:
        """For full rows with no mask, where nothing else waits for the device. So this does only if the last such
        batch, whose keys have long arrived, had prefixes to share."""
        last, _last_keys[self.patch] = _last_keys.get(self.patch), self.keys
        waits = last is None or not self.keys.need_a_wait or torch.are_deterministic_algorithms_enabled()
        return (waits or (last is not None and last.rows_share)) and self.keys.rows_share

    def check(self, guard: Guard, trunk: nn.Module, layers: Sequence[nn.Module]) -> None:
        """Raises `Declined` unless equal keys give equal inputs. `guard` is that of the model which embeds."""
        if self._media:
            self._check_media(trunk)
        known = *_NO_KEYS, *self._per_token, *self._media
        for name, value in self._arguments.items():
            if isinstance(value, Tensor) and value.numel() > 1 and name not in known:
                raise Declined(f"the call has `{name}`, which may differ between tokens with equal ids")
        if guard.foreign:
            raise Declined("code of your own runs between the ids and the layers, and may tell the rows apart")
        key = "embeds alike", id(trunk), *form_of(self._arguments)
        guard.remember(key, lambda: _AlikeDryRun(guard, trunk, layers).run(self._arguments))

    def _check_media(self, trunk: nn.Module) -> None:
        given = [self._arguments[name] for name in self._media]
        if not self._compares_media or not all(type(it) is Tensor and not it.requires_grad for it in given):
            raise Declined("the call has images or audio, for which equal ids may stand")
        towers = {*self.patch.module.modules()} - {*trunk.modules()} if torch.is_grad_enabled() else ()
        weights = weights_of(self.patch.module)
        has_hook = any(foreign_hook(it, captures=False) and may_change_modules(it) for it in towers)
        if has_hook or any(weight.trained for it in towers for weight in weights[it].values()):
            raise Declined("what embeds its images or audio is trained, or has a hook", "freeze tower and projector")


def check_no_dropout(layer: LayerPatch, guard: Guard, form: CallForm, trunk: nn.Module) -> None:
    """The probes find any but an adapter's, for which they have a stub."""
    if guard.remember("dropout", _has_dropout_module, guard):
        raise Declined("a layer or its adapter has dropout", "set that to 0")
    for need in filter(None, layer.rows_needed(guard, form._replace(shares_prefixes=True), trunk)):
        raise need.reason.within()


def _has_dropout_module(guard: Guard) -> bool:
    return any(isinstance(it, nn.Dropout) and it.training and it.p for it in guard.modules())


def _keys_in(arguments: Kwargs, shape: tuple[int, int]) -> dict[str, Tensor]:
    return {name: it for name, it in arguments.items() if name not in _NO_KEYS and _is_key(it, shape)}


def _is_key(value: object, shape: tuple[int, int]) -> bool:
    is_readable = type(value) is Tensor and (value.is_cpu or value.is_cuda) and not value.is_floating_point()
    return is_readable and value.shape[-2:] in (shape, (1, shape[1]))  # type: ignore[attr-defined]


class _AlikeDryRun(_DryRun):
    """Its three rows begin alike, and differ before and after that. With positions, one begins in another column."""

    def _batch(self, arguments: Kwargs) -> dict[str, Any]:
        batch, has_mask = super()._batch(arguments), arguments.get("attention_mask") is not None
        starts = [2, 2, 0] if arguments.get("position_ids") is not None else [2 * has_mask] * 3
        places = torch.arange(REAL.shape[1]) - torch.tensor(starts)[:, None]
        self._alike, self._random = (places >= 0) & (places < _ALIKE), torch.get_rng_state()
        for name, value in _keys_in(batch, (len(REAL), REAL.shape[1])).items():
            if name == "position_ids":
                batch[name] = (places % REAL.shape[1]).expand(value.shape)
            else:
                batch[name] = value.masked_scatter(self._alike, value[0, :_ALIKE].repeat(len(REAL)))
        real = (places >= 0) & (places < _ALIKE + torch.arange(len(REAL))[:, None])
        return batch | {"attention_mask": real.long() if has_mask else None}

    def _layer(self, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        for tensor in tensors_in((*args, *kwargs.values())):
            if tensor.shape[:2] in (REAL.shape, (1, REAL.shape[1])):
                found = tensor.detach().expand(*REAL.shape, *tensor.shape[2:])[self._alike].unflatten(0, (-1, _ALIKE))
                if not found.allclose(found[0], 1e-5, 1e-6):
                    self._check_no_draws()
                    raise Declined("the model gives its layers other inputs for tokens with equal ids and positions")
        result = super()._layer(layer, *args, **kwargs)
        if not self.calls:
            raise Declined("its first layer gets no mask of transformers' own making")
        return result

    def _after_trunk(self, *call: Any) -> None:
        self._check_no_draws()
        super()._after_trunk(*call)

    def _check_no_draws(self) -> None:
        if not torch.get_rng_state().equal(self._random):
            raise Declined("the model has dropout or noise outside its layers", "set that to 0")
