"""Defer the masks that transformers would build, and learn by behaviour which tokens each lets a token see."""

import inspect
import threading
from collections.abc import Callable, Iterable
from functools import cache, cached_property, partial, wraps
from typing import TYPE_CHECKING, Any, Self, cast

import torch
from torch import Tensor, nn

from liger_dist._home import home
from liger_dist._types import Kwargs
from liger_dist.ops._documents import Documents, KeyRanges
from liger_dist.report import Declined

if TYPE_CHECKING:
    from liger_dist.tokens.layout import TokenLayout

RECURRENT = "recurrent"  # in place of an attention back end
_PAIRS = 2**24  # of queries and keys that are looked at together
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
            mask = Mask(build, arguments)
            return mask.dense if mask.hides_nothing else thread.maker.defer(mask)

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


class Whole:
    """It allows only the slices that take all of it, as a model makes where it may want some of the logits alone."""

    def __getitem__(self, index: object) -> Self:
        parts = index if type(index) is tuple else (index,)
        if not all(type(it) is slice and not it.start and it.stop is it.step is None for it in parts):
            raise TypeError("this stands for a mask, and has no parts")
        return self


class Mask(Whole):
    """What transformers has asked its mask interface for. It stands in the arguments of the layers."""

    layout: "TokenLayout"  # that it belongs to
    has_choice = True  # whether the model could attend in another way, so that this one is the user's choice
    documents: Documents | None = None  # once it is resolved: what attention takes in its place, or None for `dense`
    causal = True
    ranges: KeyRanges | None = None  # of the kept tokens, where documents and a window do not say what they see
    silent: Tensor | None = None  # the kept positions that see nothing

    def __init__(self, build: Callable[..., Any], arguments: Kwargs) -> None:
        self._build, self._arguments = build, arguments
        get: Any = arguments.get
        self.shape, self.device, self.dtype = (get("batch_size"), get("q_length")), get("device"), get("dtype")
        self.function, self.padding, self.window = get("mask_function"), get("attention_mask"), get("local_size")
        self.backend = next((kind for kind in ("flash", "eager") if kind in build.__name__), "sdpa")

    @cached_property
    def dense(self) -> Any:
        """Stock's own, built once for all layers."""
        return self._build(**self._arguments)

    def dense_on(self, device: torch.device) -> Any:
        """The hook of a `device_map` would have moved that, and has found no tensor here."""
        return self.dense.to(device) if isinstance(self.dense, Tensor) else self.dense

    @cached_property
    def real(self) -> Tensor | None:
        """(1, kept): false at the `silent` positions. None if there are none."""
        if self.silent is None or self.documents is None:
            return None
        return self.silent.new_ones(self.documents.bounds[-1], dtype=torch.bool).index_fill_(0, self.silent, False)[
            None
        ]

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
        if self.has_own_pattern and (self.backend == "flash" or not _is_of_transformers(self.function)):
            raise Declined("the mask has a pattern of the model's own")
        if torch.device(self.device).type not in ("cpu", "cuda"):
            raise Declined("the mask is on neither a CPU nor a GPU")

    @property
    def cuts_rows(self) -> bool:
        return self.window is not None and self.window < self.shape[1]

    @property
    def has_own_pattern(self) -> bool:
        """Whether the model has added a function to it, so that a few keys cannot vouch for the rest."""
        return bool(self._arguments.get("use_vmap"))

    @property
    def hides_nothing(self) -> bool:
        """As that of a cross-attention with no padding, or with no encoder at all."""
        return self.padding is None and self.is_bidirectional

    @property
    def is_bidirectional(self) -> bool:
        return self._has_function("bidirectional_mask_function")

    def _has_function(self, name: str) -> bool:
        return home(self.function) == "transformers.masking_utils" and self.function.__name__ == name

    @property
    def is_causal(self) -> bool:
        """Whether its function is transformers' plain causal one, and so need not be tried."""
        return self._has_function("causal_mask_function")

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

    def key_ranges(self) -> Tensor:
        """(3, batch, length): the first key that each token sees, the one after its last, and how many it sees."""
        (rows, length), index, parts = self.shape, partial(torch.arange, device=self.device), []
        row, key, step = index(rows)[:, None, None], index(length, dtype=torch.int32), _PAIRS // (rows * length) + 1
        for query in index(length)[None, :, None].split(step, 1):
            sees = self.function(row, query.new_zeros(()), query, index(length)[None, None]).expand(
                rows, query.shape[1], length
            )
            ends = (key + 1).where(sees, 0).amax(-1)
            parts.append(torch.stack((key.where(sees, length).amin(-1), ends, sees.sum(-1, dtype=torch.int32))))
        return torch.cat(parts, 2)


def _is_of_transformers(function: object) -> bool:
    """Those only index and compare, so they can be given many queries and keys at once."""
    if type(function) in (tuple, list):
        return all(map(_is_of_transformers, cast(Iterable[object], function)))
    cells = getattr(function, "__closure__", None) or ()
    is_known = not callable(function) or home(function).startswith("transformers.")
    return is_known and all(_is_of_transformers(cell.cell_contents) for cell in cells)
