"""What one call of one layer costs at each level, in bytes and in time."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from liger_dist.ops._head import MOST_16_BIT_SUMMANDS

# What a level repeats beside its GEMMs, as a share of the layer's own. They only rank choices that save the same bytes.
_ELEMENT_WISE, _COPYING = 0.1, 0.3


class Batch(NamedTuple):
    rows: int
    length: int
    padded: bool = False

    @property
    def tokens(self) -> int:
        return self.rows * self.length


@dataclass(frozen=True)
class Attention:
    """What grows with the square of the length, and what a mask adds."""

    pair_kept: int  # bytes for each query and key, where the scores are built
    pair_working: int
    mask_kept: int  # bytes for each query and key, where there is a mask
    repeated_heads: int  # bytes a token: with a mask, transformers repeats the key-value heads
    window: int | None  # from this length on there is a mask without padding too

    def masked(self, batch: Batch) -> bool:
        return batch.padded or (self.window is not None and batch.length >= self.window)


@dataclass(frozen=True)
class Block:
    """A norm, an MLP, attention, or any other part of a layer. The first four are bytes a token."""

    kept: float = 0  # at `lean`
    rebuilt: float = 0  # what `keep` and a repeat hold beside that
    working: float = 0  # at the height of its backward, beside what is kept
    replayed: float = 0  # what `layer` keeps
    trained: int = 0  # elements
    casts: int = 0  # bytes of autocast's copies of its weights
    multiplied: float = 0  # weights that a token meets in a repeat
    tiles: Literal["whole", "children", "experts"] | None = None  # how a fused MLP runs
    attention: Attention | None = None


@dataclass(frozen=True)
class Layer:
    blocks: tuple[Block, ...]
    stream: int  # bytes a token of the residual stream
    elements: int
    trained: int
    repeatable: bool

    def on_a_constant(self) -> "Layer":
        """Where the input needs no gradient, casts of it have no history by which `lean` could know them."""
        blocks = (replace(b, kept=b.kept + b.rebuilt, rebuilt=0) if b.attention else b for b in self.blocks)
        return replace(self, blocks=tuple(blocks))


class Cost(NamedTuple):
    kept: int  # from its forward to its backward
    peak: int  # in its backward: what it kept, its working set, and its own gradients
    lingering: int  # still on the device at the loss, if it is the last layer
    time: int


def layer_cost(layer: Layer, level: str, batch: Batch, tile_tokens: int, gradient_size: int) -> Cost:
    """A layer's backward runs through its blocks from the last: each frees what it kept, and leaves its gradients."""
    tokens, repeat = batch.tokens, level in ("layer", "offload")
    stream = layer.stream * tokens
    held = peak = time = 0.0
    gradients = sum(block.trained for block in layer.blocks) * gradient_size
    for block in layer.blocks:
        kept, working = _block_bytes(block, level, batch, tile_tokens, gradient_size)
        held += kept
        # With the stream's gradient; and, where a GEMM is the height, its input and the gradient of that.
        peak = max(peak, held + working + gradients + (1 if block.attention else 3) * stream)
        gradients -= block.trained * gradient_size
        if repeat or (level == "mlp" and block.tiles):
            time += block.multiplied
    if not repeat:
        return Cost(int(held), int(peak), 0, int(time * tokens))
    shelf = stream + int(sum(block.replayed for block in layer.blocks) * tokens)
    casts = sum(block.casts for block in layer.blocks if block.tiles != "whole")  # autocast caches them
    time *= tokens * (1 + _ELEMENT_WISE + _COPYING * (level == "offload"))
    if level == "layer":
        return Cost(shelf + casts, int(peak), 0, int(time))
    return Cost(casts, int(peak) + stream, shelf, int(time) + 1)  # the input of the layer before is fetched meanwhile


def _block_bytes(block: Block, level: str, batch: Batch, tile_tokens: int, gradient_size: int) -> tuple[float, float]:
    """What a block holds when its layer's backward starts, and what its own backward adds."""
    tokens, tile = batch.tokens, min(batch.tokens, tile_tokens)
    if block.tiles == "whole" and level != "keep":
        if level == "lean":
            return block.kept * tokens, block.working * tokens + block.casts
        wide_sums = 4 * block.trained * (tokens > MOST_16_BIT_SUMMANDS * tile and gradient_size < 4)
        # The tiles' working set is gone before the fp32 sums are rounded.
        return 0, max(block.working * tile + max(wide_sums - gradient_size * block.trained, 0), wide_sums) + block.casts
    if block.tiles and level == "mlp":
        at_once = tokens if block.tiles == "experts" else tile
        return block.casts, (block.kept + block.rebuilt + block.working) * at_once
    kept = (block.kept + block.rebuilt * (level not in ("lean", "mlp"))) * tokens + block.casts
    working = block.working * tokens
    if (attention := block.attention) is not None:
        pairs = tokens * batch.length
        kept += attention.pair_kept * pairs
        working = max(working, attention.pair_working * pairs)  # the scores are gone before the rest is made
        if attention.masked(batch):
            kept += attention.mask_kept * pairs + attention.repeated_heads * tokens
    return kept, working
