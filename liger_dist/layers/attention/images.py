"""Attention in a tower that joins its images, in one call.

With SDPA such a module attends to each image by itself, and waits for the device three times. Its code for
FlashAttention passes the images' bounds instead, so a copy of its forward takes that way, to our attention.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from liger_dist._home import home
from liger_dist._internals.attention import has_flash
from liger_dist._internals.autograd import version
from liger_dist._internals.transformers import attention_implementation
from liger_dist._types import Args, Kwargs
from liger_dist.layers.attention.documents import AttentionFunction, Registry, is_plain_sdpa, within_documents
from liger_dist.memory.policy import CheckpointPolicy, current_policy
from liger_dist.ops._dispatch import autocast_dtype
from liger_dist.ops._documents import Documents
from liger_dist.patches.rebind import Rebinding
from liger_dist.report import Declined
from liger_dist.tokens.masks import Mask

_ASKS, _BOUNDS = "is_flash_attention_requested", "cu_seqlens"
_FEWEST = 3  # images. SDPA has the faster kernel, and for fewer that outweighs its calls.
_known = WeakIdKeyDictionary()  # by tensor of bounds: its version, and the documents


def replacements(code: Rebinding) -> dict[str, object] | None:
    """The globals for that copy. None unless the forward is one of those."""
    forward = code.chain[-1]
    is_tower = _ASKS in code.names and _BOUNDS in inspect.signature(forward).parameters
    if not is_tower or not home(forward).startswith("transformers.models."):
        return None
    registries = (name for name in code.names if hasattr(type(code.scope[name]), "get_interface"))
    return {_ASKS: lambda *_, **__: True, **{name: _Registry(code.scope[name]) for name in registries}}


def takes(module: nn.Module, names: list[str], args: Args, kwargs: Kwargs) -> bool:
    """`names` are those of the forward's parameters."""
    given = dict(zip(names, args, strict=False)) | kwargs
    bounds, x = given.get(_BOUNDS), given.get(names[0])
    if type(bounds) is not Tensor or type(x) is not Tensor or bounds.ndim != 1 or len(bounds) <= _FEWEST:
        return False
    if any(it is not None and it is not False for name, it in given.items() if "mask" in name or "output_" in name):
        return False
    if module.training and any(vars(module).get(name) for name in ("attention_dropout", "dropout")):
        return False
    on_flash = has_flash(x.device, autocast_dtype(x) or x.dtype, getattr(module, "head_dim", 1))
    is_sdpa = attention_implementation(getattr(module, "config", None)) == "sdpa"
    return is_sdpa and (x.is_cpu or on_flash) and torch.backends.cuda.flash_sdp_enabled() and not bounds.is_meta


class _Registry(Registry):
    def get_interface(self, *args: object, **kwargs: object) -> AttentionFunction:
        return _within_images(self._registry.get_interface(*args, **kwargs))

    def __getitem__(self, name: str) -> AttentionFunction:
        raise Declined("it names its attention function")


def _within_images(function: AttentionFunction) -> Callable[..., Any]:
    def attend(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *args: object, **options: Any) -> Any:
        bounds: Any = options.get("cu_seq_lens_q")
        if not is_plain_sdpa(function, args, options) or bounds is not options.get("cu_seq_lens_k", ()):
            raise Declined("its attention is more than plain SDPA within each image")
        mask, causal = object.__new__(Mask), options.get("is_causal")
        mask.causal = bool(getattr(module, "is_causal", True) if causal is None else causal)
        mask.backend, mask.window, mask.documents = "sdpa", None, _documents(bounds, q.device)
        if len(q) != 1 or mask.documents.bounds[0] or not mask.documents.bounds[-1] == q.shape[2] == k.shape[2]:
            raise Declined("its bounds do not cover its tokens")
        policy = current_policy() or CheckpointPolicy("keep", 0)
        return within_documents(policy, function, module, q, k, v, **options | {"attention_mask": mask})

    return attend


def _documents(bounds: Tensor, device: torch.device) -> Documents:
    """All layers get the same tensor, so only the first waits for it."""
    state = bounds.is_inference() or version(bounds), device
    if (known := _known.get(bounds)) is None or known[0] != state:
        _known[bounds] = known = state, Documents.of([*dict.fromkeys(bounds.tolist())], device)
    return known[1]
