"""A replayed span of layers as one autograd node."""

from collections.abc import Hashable, Sequence
from itertools import compress

import torch
from torch import Tensor

from liger_dist._internals.autograd import Context, version
from liger_dist.graphs.capture import Job, LayerGraph, as_captured
from liger_dist.layers.weights import WEIGHT_HAS_CHANGED
from liger_dist.ops._dispatch import autocast_dtype
from liger_dist.ops._low_rank import draw_seed
from liger_dist.ops._node import Node
from liger_dist.ops._sink import set_gradient_order
from liger_dist.state.guard import Guard


def placement(job: Job) -> Hashable:
    """Of the tensors that a graph reads where they are."""
    tensors = job.tensors[job.copied :]
    return (*map(Tensor.data_ptr, tensors), *map(Tensor.stride, tensors))


def replay(graph: LayerGraph, job: Job, placed: Hashable, guards: list[Guard], owner: object) -> Sequence[Tensor]:
    """The layers' flat results. `owner` lives until their backward."""
    own = job.tensors[job.inputs :]
    trained = [job.tensors[index] for index in graph.with_grad if index >= job.inputs]
    call = _Call(graph, job._replace(tensors=own), placed, guards, owner)
    outputs = _Replay.apply(call, *job.tensors[: job.inputs], *trained)
    set_gradient_order(map(job.tensors.__getitem__, graph.trial.order), *outputs)
    return outputs


class _Call:
    """`job` has only the layers' own tensors, which are not saved through autograd: see `layers.weights.Run`."""

    def __init__(self, graph: LayerGraph, job: Job, placed: Hashable, guards: list[Guard], owner: object) -> None:
        self.graph, self.job, self.placed, self.guards, self.owner = graph, job, placed, guards, owner
        self.versions = [*map(version, job.tensors)]
        self.seeds = [draw_seed(graph.pool.device) for _ in range(graph.trial.seeds)]  # as an eager call would


class _Replay(Node):
    @staticmethod
    def forward(ctx: Context, call: _Call, *given: Tensor) -> tuple[Tensor, ...]:
        graph, inputs = call.graph, given[: call.job.inputs]
        outputs, ctx.activations = graph.forward((*inputs, *call.job.tensors), call.seeds)
        ctx.call, ctx.autocast = call, autocast_dtype(inputs[0])
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*compress(outputs, graph.are_constant))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Context, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call = ctx.call
        graph, job = call.graph, call.job._replace(tensors=(*ctx.saved_tensors, *call.job.tensors))
        if [*map(version, call.job.tensors)] != call.versions:
            raise RuntimeError(WEIGHT_HAS_CHANGED)
        from_cache = any(grad is not None and not is_root for grad, is_root in zip(grads, graph.roots, strict=True))
        found: Sequence[Tensor | None]
        if torch.is_grad_enabled() or from_cache or placement(job) != call.placed or not graph.trial.holds():
            found = _eagerly(call, job, ctx.autocast, grads)
        else:
            found = graph.backward(job.tensors, call.seeds, ctx.activations, [*compress(grads, graph.roots)])
        by_index = dict(zip(graph.with_grad, found, strict=True))
        return None, *(by_index.pop(index, None) for index in range(job.inputs)), *by_index.values()


def _eagerly(
    call: _Call, job: Job, autocast: torch.dtype | None, grads: Sequence[Tensor | None]
) -> Sequence[Tensor | None]:
    """From a second run with the same dropout, for a backward that the graph cannot serve."""
    if not all(map(Guard.holds, call.guards)):
        raise RuntimeError(
            "a layer that ran as a CUDA graph must run again for this backward, and its mode, adapters or settings "
            'have changed since its forward; change them after backward, or set "graphs": false'
        )
    creates_graph, kind = torch.is_grad_enabled(), call.graph.pool.device.type
    with torch.enable_grad(), as_captured(call.seeds):
        # Views, or the hooks on the caller's tensors would fire twice.
        tensors = [it.view_as(it) if it.requires_grad else it for it in job.tensors]
        with torch.autocast(kind, autocast, autocast is not None):
            outputs = job.function(tensors, job.policy(), is_static=False)[1]
        given, wanted = [grad is not None for grad in grads], [tensors[index] for index in call.graph.with_grad]
        roots, incoming = [*compress(outputs, given)], [grad for grad in grads if grad is not None]
        return torch.autograd.grad(roots, wanted, incoming, create_graph=creates_graph, allow_unused=True)
