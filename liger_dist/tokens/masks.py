"""Defer the masks that transformers would build, and learn by behaviour which tokens each lets a token see."""

import inspect
import threading
from collections.abc import Callable
from functools import cache, cached_property, partial, wraps
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from liger_dist._home import home
from liger_dist._types import Kwargs
from liger_dist.ops._documents import Documents
from liger_dist.report import Declined

if TYPE_CHECKING:
    from liger_dist.tokens.layout import TokenLayout

_PROBES = (3, 7, 31, 127, 509, 2039, 8191)  # multipliers that scatter some keys over each row


class _Thread(threading.local):
    maker: Any = None  # the innermost call of a model of ours. Its `defer` gives what takes the place of a mask.


thread = _Thread()


@cache
def watch_masks() -> None:
    """transformers has one registry for all models. Outside a call of ours, the functions in it do as before."""
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS as registry

    def watched(build: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(build)
        def build_or_defer(*args: Any, **arguments: Any) -> Any:
            if args or torch.compiler.is_compiling() or thread.maker is None:
                return build(*args, **arguments)
            return thread.maker.defer(Mask(build, arguments))

        return build_or_defer

    for name, build in list(registry.items()):
        if home(build) == "transformers.masking_utils" and "flex" not in name:
            registry.register(name, watched(build))


def asking_module() -> nn.Module | None:
    """While a mask is asked for: the innermost module whose method runs. A hook may call any other model."""
    frame: Any = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(found := frame.f_locals.get("self"), nn.Module):
            return found
        frame = frame.f_back
    return None


class Mask:
    """What transformers has asked its mask interface for. It stands in the arguments of the layers."""

    layout: "TokenLayout"  # that it belongs to
    has_choice = True  # whether the model could attend in another way, so that this one is the user's choice
    documents: Documents | None = None  # once it is resolved: what attention takes in its place, or None for `dense`
    silent: Tensor | None = None  # the kept positions that see nothing

    def __init__(self, build: Callable[..., Any], arguments: Kwargs) -> None:
        self._build, self._arguments = build, arguments
        get: Any = arguments.get
        self.shape, self.device = (get("batch_size"), get("q_length")), get("device")
        self.function, self.padding, self.window = get("mask_function"), get("attention_mask"), get("local_size")
        self.backend = next((kind for kind in ("flash", "eager") if kind in build.__name__), "sdpa")

    @cached_property
    def dense(self) -> Any:
        """Stock's own, built once for all layers."""
        return self._build(**self._arguments)

    def is_plain(self) -> None:
        """It has turned out to be plainly causal, which stock need not wait for the device to learn again."""
        if self._arguments.get("allow_is_causal_skip", True):
            self.dense = None

    def check(self) -> None:
        """Raises `Declined` unless it is for one whole batch of self-attention, by a function of transformers' own."""
        arguments = self._arguments
        offsets = [arguments.get(name, 0) for name in ("q_offset", "kv_offset")]
        if any(isinstance(it, Tensor) or it for it in offsets) or arguments.get("kv_length") != self.shape[1]:
            raise Declined("there are tokens in a key-value cache, or the mask is not of the batch's length")
        if not all(self.shape) or (self.padding is not None and self.padding.shape != self.shape):
            raise Declined("the mask has another shape than the batch")
        if arguments.get("use_vmap"):
            raise Declined("the mask has a pattern of the model's own")
        if torch.device(self.device).type not in ("cpu", "cuda"):
            raise Declined("the mask is on neither a CPU nor a GPU")

    @property
    def cuts_rows(self) -> bool:
        return self.window is not None and self.window < self.shape[1]

    @property
    def is_causal(self) -> bool:
        """Whether its function is transformers' plain causal one, and so need not be tried."""
        return home(self.function) == "transformers.masking_utils" and self.function.__name__ == "causal_mask_function"

    def starts(self) -> tuple[Tensor, Tensor]:
        """(batch, length): where a document starts. And whether each token sees just its document, up to itself and
        within the window, by the keys at both ends of that range, beyond them, and some others. All on the device."""
        rows, length = self.shape
        index = partial(torch.arange, device=self.device)
        row, query = index(rows)[:, None, None], index(length)[None, :, None]

        def sees(keys: Tensor) -> Tensor:
            return self.function(row, query.new_zeros(()), query, keys).expand(rows, length, keys.shape[-1])

        starts = ~sees((query - 1).clamp_(min=0))
        first = (query * starts).cummax(1).values
        first = first if self.window is None else torch.maximum(first, query - self.window + 1)
        others = query + 1, query * 0, query * 0 + length - 1, *((query * each + each) % length for each in _PROBES)
        keys = torch.cat([it.expand(rows, length, 1) for it in (query, first, first - 1, *others)], -1).clamp_(
            0, length - 1
        )
        return starts[..., 0], (sees(keys) == ((first <= keys) & (keys <= query))).all()
