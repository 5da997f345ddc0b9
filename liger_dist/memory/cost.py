"""What one call of one layer costs at each level, in bytes and in time, from the costs of its parts."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch

from liger_dist.ops._attention import BLOCK_QUERIES
from liger_dist.ops._head import MOST_16_BIT_SUMMANDS

# The time that a recompute takes beyond its GEMMs, as a share of theirs. These only rank choices that save the same.
_ELEMENT_WISE, _COPYING = 0.1, 0.3


class Precision(NamedTuple):
    """The types and the device of a call."""

    stream_dtype: torch.dtype
    autocast: torch.dtype | None
    cuda: bool
    kernels: bool  # False where the ops take their PyTorch paths, which have fp32 temporaries

    @property
    def dtype(self) -> torch.dtype:
        """The type in which the GEMMs run."""
        return self.autocast or self.stream_dtype

    @property
    def stream(self) -> int:
        return self.stream_dtype.itemsize

    @property
    def compute(self) -> int:
        return self.dtype.itemsize


class BatchShape(NamedTuple):
    rows: int
    length: int
    padded: bool = False
    documents: bool = False  # whether attention that can do so takes documents in place of a mask
    split: int = 1  # ranks that share each sequence through Ulysses; `length` is one rank's
    share: float = 1.0  # the share of real tokens, where padding is dropped in all but the sublayers that attend

    @property
    def tokens(self) -> int:
        return round(self.rows * self.length * self.share)

    def of(self, part: "Part") -> "BatchShape":
        return self._replace(share=1.0) if part.attends else self


@dataclass(frozen=True)
class Scores:
    """The memory of attention that grows with the square of the length, and what a mask adds."""

    pair_kept: int  # bytes for each query and key, where the scores are built
    pair_working: int
    mask_kept: int  # bytes for each query and key, where there is a mask
    repeated_heads: int  # bytes a token: with a mask, transformers repeats the key-value heads
    window: int | None  # from this length on there is a mask without padding too
    token_kept: int = 0  # bytes a token, where the scores are built
    within: bool = False  # whether `ops.attention` can take the place of a mask
    block_working: int = 0  # bytes for each query and key of one block, where that op takes its PyTorch path

    def apply(self, batch: BatchShape) -> bool:
        """Whether these costs arise. They do not where our attention takes the place of a mask."""
        return not (self.within and batch.documents and self.masked(batch))

    def masked(self, batch: BatchShape) -> bool:
        return batch.split == 1 and (batch.padded or (self.window is not None and batch.length >= self.window))


@dataclass(frozen=True)
class Part:
    """A norm, an MLP, attention, or any other part of a layer. The first four are bytes a token."""

    kept: float = 0  # what `lean` holds
    rebuilt: float = 0  # what `keep` holds as well. So does a recompute, unless the part is `fused`.
    working: float = 0  # what its backward adds at its peak
    replayed: float = 0  # what `layer` keeps
    trained: int = 0  # elements of its trained weights
    casts: int = 0  # bytes of autocast's copies of its weights, which its own code keeps
    temporary: int = 0  # bytes of such a copy that lives for one GEMM
    multiplied: float = 0  # weights that a token meets in a recompute
    fused: bool = False  # whether it is part of a node of ours
    attends: bool = False  # whether its sublayer has attention
    tiles: Literal["node", "children", "whole", "experts"] | None = None  # how `mlp` recomputes it
    scores: Scores | None = None
    heads: tuple[int, int, int] = (0, 0, 1)  # of attention: bytes a token of q and of k with v, and the key-value heads

    def exchanged(self, ranks: int) -> "Part":
        """Return the cost under Ulysses.

        The output is then kept in two layouts, and `layer` keeps q, k and v so that it repeats no all-to-all.
        """
        queries, own, count = self.heads
        others = own * max(ranks // count, 1)  # no rank has less than one key-value head
        kept, working = self.kept + queries + others - own, self.working + queries + others
        return replace(self, kept=kept, working=working, replayed=self.replayed + 2 * queries + others)


@dataclass(frozen=True)
class Layer:
    parts: tuple[Part, ...]
    stream: int  # bytes a token of the residual stream
    elements: int
    trained: int
    recomputable: bool

    def on_a_constant(self) -> "Layer":
        """Return the cost for an input that needs no gradient, whose casts `lean` cannot recognise."""
        parts = (replace(p, kept=p.kept + p.rebuilt, rebuilt=0) if p.scores and not p.fused else p for p in self.parts)
        return replace(self, parts=tuple(parts))


class Cost(NamedTuple):
    kept: int  # from its forward to its backward
    peak: int  # in its backward: what it kept, its working set, and its own gradients
    lingering: int  # still on the device at the loss, if it is the last layer
    time: int


def layer_cost(layer: Layer, level: str, batch: BatchShape, tile_tokens: int, gradient_size: int) -> Cost:
    """Backward runs through the parts from the last. Each frees what it has kept, and leaves its gradients."""
    tokens, recomputed = batch.tokens, level in ("layer", "offload")
    if batch.split > 1:
        layer = replace(layer, parts=tuple(part.exchanged(batch.split) for part in layer.parts))
    stream = layer.stream * tokens
    held = peak = time = 0.0
    gradients = sum(part.trained for part in layer.parts) * gradient_size
    for part in layer.parts:
        kept, working = _part_bytes(part, level, batch.of(part), tile_tokens, gradient_size)
        held += kept
        # One tensor of the stream's size is its gradient. Where the peak is at a GEMM, that GEMM's input is another.
        # The input's gradient is a third, except in a node of ours, where it takes the input's place.
        streams = 1 if part.scores else 2 + bool(part.multiplied and not part.fused)
        peak = max(peak, held + working + part.temporary + gradients + streams * layer.stream * batch.of(part).tokens)
        gradients -= part.trained * gradient_size
        if recomputed or (level == "mlp" and part.tiles):
            time += part.multiplied * batch.of(part).tokens
    if not recomputed:
        return Cost(int(held), int(peak), 0, int(time))
    replayed = [
        part for part in layer.parts if not (part.scores and part.scores.pair_kept and part.scores.apply(batch))
    ]
    saved = stream + int(sum(part.replayed * batch.of(part).tokens for part in replayed))
    casts = sum(part.casts for part in layer.parts)  # autocast caches them
    time *= 1 + _ELEMENT_WISE + _COPYING * (level == "offload")
    if level == "layer":
        return Cost(saved + casts, int(peak), 0, int(time))
    return Cost(casts, int(peak) + stream, saved, int(time) + 1)  # the input of the layer before is fetched meanwhile


def _part_bytes(part: Part, level: str, batch: BatchShape, tile_tokens: int, gradient_size: int) -> tuple[float, float]:
    """Return what a part holds when its layer's backward starts, and what its own backward adds."""
    tokens, tile = batch.tokens, min(batch.tokens, tile_tokens)
    if part.tiles == "node" and level not in ("keep", "lean"):
        wide_sums = 4 * part.trained * (tokens > MOST_16_BIT_SUMMANDS * tile and gradient_size < 4)
        # The tiles' working set is gone before the fp32 sums are rounded.
        return 0, max(part.working * tile + max(wide_sums - gradient_size * part.trained, 0), wide_sums)
    if part.tiles == "experts" and level not in ("keep", "lean"):  # the gradients take the place of the product
        return 0, part.working * tokens
    if part.tiles and level == "mlp":
        return part.casts, (part.kept + part.rebuilt + part.working) * (tokens if part.tiles == "whole" else tile)
    rebuilds = level in ("lean", "mlp") or (part.fused and level != "keep")
    kept, working = (part.kept + part.rebuilt * (not rebuilds)) * tokens + part.casts, part.working * tokens
    if (scores := part.scores) is not None and scores.apply(batch):
        pairs = tokens * batch.length
        kept += scores.pair_kept * pairs + scores.token_kept * tokens
        working = max(working, scores.pair_working * pairs)  # the scores are gone before the rest is made
        if scores.masked(batch):
            kept += scores.mask_kept * pairs + scores.repeated_heads * tokens
    if scores is not None and not scores.apply(batch):
        queries = min(batch.length, BLOCK_QUERIES)
        working += scores.block_working * queries * min(batch.length, queries + (scores.window or batch.length))
    return kept, working
