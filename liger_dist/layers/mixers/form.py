"""Learn how a mixer can be given documents, and whether stock's padding leaves a trace in it."""

import inspect
from collections.abc import Callable
from functools import lru_cache, partial
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from liger_dist._internals.modules import descendants
from liger_dist._types import Args, Kwargs
from liger_dist.engines.live import Weights
from liger_dist.layers.attention.form import calls_attention
from liger_dist.layers.mixers.functions import MixerCode, within
from liger_dist.layers.mixers.rows import by_document
from liger_dist.ops._documents import Documents
from liger_dist.probe.followed import Followed
from liger_dist.probe.samples import sample
from liger_dist.probe.tokenwise import MIXES, Trial, check_tokenwise, probed, results_at, tokenwise_clone
from liger_dist.report import Declined
from liger_dist.state.guard import Guard, outcome_of

# Rows of 23 positions: where each one's real tokens start and end. On the left, the last pad predicts a label.
_PADDED = {False: ((0, 23), (0, 1), (0, 12)), True: ((0, 23), (22, 23), (9, 20))}


class MixerForm(NamedTuple):
    joins: bool  # whether it mixes tokens only in our functions. If not, it gets each document as a row.
    ignores_left_padding: bool  # whether stock's result after padding is that of a fresh start
    results: int | None  # how many there are, if they are a tuple


@lru_cache(maxsize=1024)
def _mask_name(forward: Any) -> str | None:
    names = [*inspect.signature(forward).parameters] if isinstance(forward, FunctionType) else []
    return next((name for name in names[2:] if "mask" in name), None)


def may_be_mixer(module: nn.Module) -> bool:
    """Whether it takes a mask, which neither goes to transformers' attention nor to a module inside it."""
    takes = [it for it in descendants(module) if _mask_name(getattr(type(it), "forward", None)) or calls_attention(it)]
    return takes == [module] and not calls_attention(module)


def forward_of(module: nn.Module) -> Callable[..., Any]:
    """With our functions, where it calls any."""
    return partial(MixerCode.of(type(module).forward).forward or type(module).forward, module)


def on_documents(
    forward: Callable[..., Any], joins: bool, documents: Documents, args: Args, kwargs: Kwargs, at_once: bool = False
) -> Any:
    with within(documents if joins else None):
        return forward(*args, **kwargs) if joins else by_document(forward, documents, at_once, args, kwargs)


def describe_mixer(module: nn.Module, width: int, weights: Callable[[], Weights]) -> MixerForm:
    """Raises `Declined` unless a document by itself has the result that it has with padding on its right."""
    joins = outcome_of(check_tokenwise, module, width, weights, _MixerTrial()) is None
    return probed(module, ("mixer", width, joins), partial(_probe, module, width, weights, joins))


def sample_arguments(module: nn.Module, mask: Tensor | None) -> Kwargs:
    named = [*inspect.signature(type(module).forward).parameters.values()][2:]
    required = [it.name for it in named if it.default is it.empty and it.kind < it.VAR_POSITIONAL]
    return dict.fromkeys(required) | {str(_mask_name(type(module).forward)): mask}


class _MixerTrial(Trial):
    """Our functions mix no tokens here. Their inputs count among the results, so that each must be at its place."""

    key, attends = "mixer", True

    def run(self, clone: nn.Module, x: Tensor, arrange: Callable[[Tensor], Tensor]) -> list[Tensor]:
        with within(None, seen := list[Tensor]()):
            out = forward_of(clone)(x, **sample_arguments(clone, None))
        if any(type(it) is not Tensor or it.shape[:2] != x.shape[:2] for it in (out, *seen)):
            raise Declined(MIXES)
        return [out, *seen]


def _probe(module: nn.Module, width: int, weights: Callable[[], Weights], joins: bool, guard: Guard) -> MixerForm:
    def first(result: Any) -> list[Tensor]:
        counts.append(len(result) if type(result) is tuple else None)
        return [result[0] if type(result) is tuple else result]

    def is_same(on_the_left: bool) -> bool:
        starts, ends = torch.tensor(_PADDED[on_the_left], device="cpu").T[..., None]
        places = torch.arange(23, device="cpu")
        real, blind = (places >= starts) & (places < ends), places == starts - 1
        kept, x = real | blind, sample((*real.shape, width), 0).detach()
        firsts = ((places == starts) | blind)[kept].nonzero()[:, 0].tolist()
        documents = Documents.of([*firsts, int(kept.sum())], x.device)
        given = sample_arguments(clone, real[kept][None] if on_the_left else None)
        in_rows = results_at(
            Followed(clone, guard.foreign), lambda x: first(forward(x, **sample_arguments(clone, real.long()))), x, kept
        )
        joined = results_at(
            Followed(clone, guard.foreign),
            lambda x: first(on_documents(forward, joins, documents, (x,), given)),
            x[kept][None],
            kept[kept][None],
        )
        return all(a.allclose(b, 1e-3, 1e-4 * a.abs().max().item()) for a, b in zip(in_rows, joined, strict=True))

    clone, counts = tokenwise_clone(weights(), module), list[int | None]()
    forward = forward_of(clone)
    if not is_same(on_the_left=False):
        raise Declined("a token's result depends on what follows it, or on the length of its row")
    # A short sample could miss a leak from far to the left. transformers tests its own mixers on padded batches.
    return MixerForm(joins, (joins or not guard.foreign) and outcome_of(is_same, True) is True, counts[0])
