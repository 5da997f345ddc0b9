"""The memory of a training step: the largest of its moments, each a sum of the parts that exist then."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from liger_dist.config import Config
from liger_dist.engines.engine import Footprint, Parameters
from liger_dist.memory.cost import BatchShape, Cost, Layer, layer_cost
from liger_dist.ops._chunks import formula_rows, largest_chunk
from liger_dist.ops._head import MOST_16_BIT_SUMMANDS, Head
from liger_dist.ops._head_gradients import SLAB_BYTES


@dataclass(frozen=True)
class OutputLayer:
    vocabulary: int
    width: int
    dtype: torch.dtype  # that it computes in
    trained: bool
    tied: bool
    cast: bool  # whether autocast copies its weight
    fused: bool


@dataclass(frozen=True)
class Outline:
    """All that the arithmetic knows of a model. The loss follows the stack `main`."""

    stacks: tuple[tuple[Layer, ...], ...]
    main: int
    head: OutputLayer | None
    embedding_trained: int  # elements
    table: int  # bytes a position of RoPE's tables
    parameters: Parameters
    kernels: bool  # False where the ops take their PyTorch paths, which have fp32 temporaries
    beside: int = 0  # bytes a token that the trunk's own projections keep, as for Gemma 4's inputs of each layer


class StackCall(NamedTuple):
    """One forward through one stack of layers."""

    stack: int
    batch: BatchShape
    accumulating: bool = False  # the gradients of an earlier batch are there
    repeated: bool = False  # the stack runs more than once before backward, so autograd sums whole gradients
    followed: bool = False  # and this is not its last run
    constant: bool = False  # its input needs no gradient


class Moment(NamedTuple):
    """Bytes by part."""

    name: str
    weights: int
    optimizer: int
    gradients: int
    buffers: int
    activations: int
    working: int

    @property
    def parts(self) -> tuple[int, ...]:
        return self[1:]

    @property
    def total(self) -> int:
        return sum(self.parts)


class Estimate:
    """The moments of one call. Those of the layers and of the loss leave out what earlier layers have kept."""

    def __init__(self, outline: Outline, footprint: Footprint, config: Config, call: StackCall) -> None:
        self.outline, self.footprint, self.config, self.call = outline, footprint, config, call
        self.layers = list(outline.stacks[call.stack])
        self.head = outline.head if call.stack == outline.main else None
        self._costs: dict[tuple[int, str], Cost] = {}
        self._head_trained = self.head.vocabulary * self.head.width if self.head and self.head.trained else 0
        # For each layer, the trained elements whose backward comes before its own.
        done = self._head_trained if call.stack == outline.main else outline.parameters.trained - self._in_stack()
        self._done = []
        for layer in reversed(self.layers):
            self._done.append(done)
            done += layer.trained
        self._done.reverse()
        first_trained = next((i for i, layer in enumerate(self.layers) if layer.trained), len(self.layers))
        self._without_backward = first_trained * call.constant
        if call.constant and first_trained < len(self.layers):
            self.layers[first_trained] = self.layers[first_trained].on_a_constant()
        batch = call.batch
        masked = any(
            p.scores.masked(batch) and p.scores.apply(batch) for layer in self.layers for p in layer.parts if p.scores
        )
        # The ids and labels, RoPE's tables, and the mask that the layers share.
        self.shared = 16 * batch.tokens + outline.table * batch.length + masked * batch.rows * batch.length**2
        self.shared += outline.beside * batch.tokens * (call.stack == outline.main)

    def cost(self, position: int, level: str) -> Cost:
        layer = self.layers[position]
        if (key := (id(layer), level)) not in self._costs:
            sizes = self.config.mlp_tile_tokens, self.footprint.gradient_size
            self._costs[key] = layer_cost(layer, level, self.call.batch, *sizes)
        cost = self._costs[key]
        return Cost(0, cost.peak, 0, cost.time) if position < self._without_backward else cost

    def uniform(self, level: str) -> list[str]:
        """`level` for every layer, but `mlp` for those that cannot be recomputed."""
        return [level if layer.recomputable or level not in ("layer", "offload") else "mlp" for layer in self.layers]

    def peak(self, levels: Sequence[str]) -> Moment:
        moments, kept = [self.at_end(), self.at_step()], 0
        for position, level in enumerate(levels):
            moments.append(self.in_layer(position, level, kept))
            if position == len(levels) - 1:
                moments.append(self.at_loss(level, kept))
            kept += self.cost(position, level).kept
        return max(moments, key=lambda moment: moment.total)

    def at_start(self) -> Moment:
        """When the first layer is called."""
        inputs = self.shared + self.layers[0].stream * self.call.batch.tokens
        moment = self._moment("start", self._gradients(0, forward=True), 0, inputs, 0)
        return moment._replace(buffers=self.footprint.gathered_first)

    def in_layer(self, position: int, level: str, before: int = 0) -> Moment:
        cost, footprint = self.cost(position, level), self.footprint
        gradients = self._gradients(self._done[position])
        if self.head is not None and (self.head.tied or footprint.root_whole) and not self._summed_whole():
            # It waits for the embedding's, so the engine has not taken it yet.
            gradients = self._gradients(self._done[position] - self._head_trained) + self._head_gradient()
        own = self.layers[position].trained * footprint.gradient_size
        activations, working = before + self.shared + cost.kept + self._lazy_logits(), cost.peak - cost.kept - own
        return self._moment("backward", gradients + own, footprint.layer_buffers, activations, working)

    def at_loss(self, last_level: str, before: int = 0) -> Moment:
        cost = self.cost(len(self.layers) - 1, last_level)
        activations = before + self.shared + cost.kept + cost.lingering + self._last_hidden_states()
        gradients = self._gradients(0, forward=True) + self._early_gradient()
        return self._moment("loss", gradients, 0, activations, self._loss_working())

    def at_end(self) -> Moment:
        """The embedding's backward makes a dense gradient beside that of a tied head, unless it can add to that."""
        footprint, outline = self.footprint, self.outline
        tied = outline.head is not None and outline.head.tied
        whole = outline.parameters.root_trained if footprint.root_whole else outline.embedding_trained
        gradients = self._gradients(outline.parameters.trained - whole) + whole * footprint.gradient_size
        second = outline.embedding_trained * footprint.gradient_size * tied
        second *= not (footprint.unhooked and outline.kernels)
        buffers, working = (0, second) if second > footprint.root_buffers else (footprint.root_buffers, 0)
        stream = self.layers[0].stream * self.call.batch.tokens
        return self._moment("embedding", gradients, buffers, self.shared + self._lazy_logits(), working + stream)

    def at_step(self) -> Moment:
        footprint = self.footprint
        gradients = footprint.standing_gradients + int(footprint.growth * self.outline.parameters.trained)
        return Moment("optimizer", footprint.weights, footprint.optimizer, gradients, 0, 0, footprint.step)

    def left_for_backward(self) -> int:
        """What the call leaves behind beside what its layers keep."""
        head, tokens = self.head, self.call.batch.tokens
        logits = (4 + head.dtype.itemsize) * tokens * head.vocabulary if head and not head.fused else 0
        # A tower's result goes through a projector, which keeps about as much again: its activation's input and output.
        states = self._last_hidden_states() * (1 if self.call.stack == self.outline.main else 2)
        return self.shared + states + self._early_gradient() + logits

    def _moment(self, name: str, gradients: int, buffers: int, activations: int, working: int) -> Moment:
        held = self.footprint
        return Moment(name, held.weights, held.optimizer, gradients, held.buffers + buffers, activations, working)

    def _in_stack(self) -> int:
        return sum(layer.trained for layer in self.layers)

    def _summed_whole(self) -> bool:
        return self.call.repeated or self.call.followed

    def _gradients(self, done: int, forward: bool = False) -> int:
        """All that exist once backward has been through so many trained elements."""
        footprint, trained = self.footprint, self.outline.parameters.trained
        earlier = footprint.growth * trained * self.call.accumulating
        if self._summed_whole():
            fresh: float = footprint.gradient_size * (trained if self.call.followed and not forward else done)
        else:
            fresh = 0 if self.call.accumulating else footprint.growth * done
        return footprint.standing_gradients + int(earlier + fresh)

    def _head_gradient(self) -> int:
        return self._head_trained * self.footprint.gradient_size

    def _early_gradient(self) -> int:
        """The fused loss computes the head's gradient in forward."""
        return self._head_gradient() if self.head and self.head.fused else 0

    def _lazy_logits(self) -> int:
        """They hold the head's input, and a script may keep the model's output through backward."""
        return self.layers[-1].stream * self.call.batch.tokens if self.head and self.head.fused else 0

    def _last_hidden_states(self) -> int:
        """The last norm's input and output."""
        return 2 * self.layers[-1].stream * self.call.batch.tokens

    def _loss_working(self) -> int:
        if (head := self.head) is None:
            return 0
        tokens, size = self.call.batch.tokens, head.dtype.itemsize
        working = self.layers[-1].stream * tokens + head.vocabulary * head.width * size * head.cast
        if not head.fused:  # the logits; and in fp32 the log-probabilities, their gradient and the logits'
            return working + tokens * head.vocabulary * (size + 12)
        weight = torch.empty(head.vocabulary, head.width, device="meta")
        row = Head(weight, weight, None, head.dtype).bytes_a_row()
        rows = largest_chunk(tokens, row, head.width * size, head.width, self.config.loss_scratch_mib)
        slab = min(SLAB_BYTES, self._head_gradient()) * (
            tokens > MOST_16_BIT_SUMMANDS * rows or head.dtype == torch.float16
        )
        working += rows * row + max(4 * rows * head.width, 2 * size * rows * head.width + slab)
        if not self.outline.kernels:  # fp32 copies of a few rows, or of a piece of each factor of a GEMM
            few_rows = min(formula_rows(rows, head.vocabulary), rows) * head.vocabulary
            pieces = min(2**21 // max(rows, head.width), head.vocabulary) * (rows + head.width) * (size < 4)
            working += 4 * max(5 * few_rows, pieces)
        return working
