"""What an engine holds on one rank's device, whatever the batch."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal


@dataclass(frozen=True)
class Parameters:
    """Of the whole model. Counts are elements."""

    elements: int
    trained: int
    frozen_bytes: int
    stored_size: int  # bytes of a trained element, as the model holds it
    largest: int  # of one trained tensor
    layer: int  # in the largest layer
    layer_trained: int
    root: int  # outside the layers
    root_trained: int


@dataclass(frozen=True)
class Optimizer:
    """The default is fused Adam."""

    slots: float = 2  # tensors of state for each parameter, in its type
    temporaries: Literal["none", "all", "one by one"] = "none"

    def working(self, elements: int, largest: int) -> int:
        return {"none": 0, "all": elements, "one by one": 2 * min(largest, elements)}[self.temporaries]


@dataclass(frozen=True)
class Footprint:
    """In bytes."""

    weights: int
    optimizer: int  # state and master copies
    gradient_size: int  # of an element, as backward makes it
    growth: float  # what stays of it, once the engine has taken it
    standing_gradients: int = 0  # allocated for good
    buffers: int = 0  # through forward and backward
    gathered_first: int = 0  # the part of those that is there when the first layer starts
    layer_buffers: int = 0  # beside those, in a layer's backward
    root_buffers: int = 0  # beside those, at the end of backward
    root_whole: bool = False  # whether the head's gradient stays whole until the end of backward
    step: int = 0  # the optimizer's temporaries
    host: int = 0  # what is offloaded


def unsharded(parameters: Parameters, optimizer: Optimizer) -> Footprint:
    size = parameters.stored_size
    trained = parameters.trained * size
    step = optimizer.working(parameters.trained, parameters.largest) * size
    return Footprint(trained + parameters.frozen_bytes, int(optimizer.slots * trained), size, size, step=step)


def ddp(parameters: Parameters, optimizer: Optimizer, gradients_are_views: bool) -> Footprint:
    alone = unsharded(parameters, optimizer)
    growth = 0 if gradients_are_views else alone.growth
    return replace(alone, growth=growth, standing_gradients=parameters.trained * parameters.stored_size)


def zero(parameters: Parameters, optimizer: Optimizer, ranks: int, config: Mapping[str, Any]) -> Footprint:
    """`config` is a DeepSpeed JSON. The defaults here are DeepSpeed's."""
    options, size = config.get("zero_optimization") or {}, parameters.stored_size

    def number(key: str, default: float) -> int:
        value = options.get(f"stage3_{key}", options.get(key))
        return int(default if value in (None, "auto") else float(value))

    def offloaded(key: str) -> bool:
        return (options.get(key) or {}).get("device", "none") != "none"

    stage, trained = number("stage", 0), parameters.trained
    if stage == 0 and size == 4:
        return unsharded(parameters, optimizer)
    share = -(-trained // ranks) if stage else trained
    weights = trained * size + parameters.frozen_bytes
    state = int(4 * share * (1 + optimizer.slots))
    summed_size = 4 if (config.get("data_types") or {}).get("grad_accum_dtype") == "fp32" else size
    bucket, contiguous = number("reduce_bucket_size", 5e8), options.get("contiguous_gradients", True)
    # The step works on an fp32 copy of its gradients, under ZeRO-3 a sub-group at a time.
    stepped = min(share, number("sub_group_size", 1e9) + parameters.largest // ranks) if stage == 3 else share
    joined = stepped * summed_size * (stage == 3 and summed_size < 4)  # flattened first, and then widened
    step = 4 * stepped + max(joined, 4 * optimizer.working(stepped, stepped))
    if stage < 2:
        flattened = min(bucket if stage else 5 * 10**8, trained) * size  # without ZeRO the bucket is no option
        found = Footprint(weights, state, size, summed_size, root_buffers=flattened, step=step)
    elif stage == 2:
        # A tensor that is larger than a bucket is reduced alone. Either way the ranks' slices are copied once more.
        in_flight = min(bucket, trained) * size
        found = Footprint(weights, state, size, summed_size / ranks, step=step)
        buckets = (bucket * size if contiguous else in_flight) * (1 + (options.get("overlap_comm") is True))
        found = replace(found, layer_buffers=buckets + in_flight)
        found = replace(found, root_buffers=buckets + max(in_flight, parameters.largest * size))
    else:
        # A weight that is needed again within the reuse distance stays gathered: half of it lies in forward.
        reused = min(number("max_reuse_distance", 1e9) // 2, number("max_live_parameters", 1e9))
        gathered = reused + number("prefetch_bucket_size", 5e7) + max(2 * parameters.layer, parameters.largest)
        in_flight = int(min(max(bucket, parameters.largest), trained) * size * (1 + 1 / ranks))
        buffers = min(gathered, parameters.elements) * weights // parameters.elements
        weights //= ranks
        standing = share * summed_size * (not offloaded("offload_optimizer")) + bucket * size * bool(contiguous)
        found = Footprint(weights, state, size, 0, standing, buffers, 0, in_flight, in_flight, step=step)
        if offloaded("offload_param"):
            found = replace(found, weights=0, host=weights)
    if stage and offloaded("offload_optimizer"):
        growth = found.growth if stage == 1 else 0
        found = replace(found, optimizer=0, growth=growth, step=0, host=found.host + state + 4 * share)
    return found


@dataclass(frozen=True)
class Fsdp:
    version: int
    ranks: int  # that share one copy of the weights
    compute_size: int | None = None  # bytes of a gathered element, under mixed precision
    reduce_size: int | None = None
    reshard: bool = True  # after a layer's forward
    offload: bool = False


def fsdp(parameters: Parameters, optimizer: Optimizer, settings: Fsdp) -> Footprint:
    """Each layer is a unit. The root's weights stay gathered from the start of forward to the end of backward."""
    ranks, alone = settings.ranks, unsharded(parameters, optimizer)
    size = settings.compute_size or parameters.stored_size
    reduce_size = settings.reduce_size or size
    gathered_size = settings.compute_size or alone.weights / parameters.elements
    if settings.version == 1 and ranks == 1 and size == parameters.stored_size and not settings.offload:
        gathered_size = 0  # the shard is the whole
    layer = int(parameters.layer * gathered_size)

    def reducing(elements: int) -> int:
        """The flat copy that is reduced, and the result. FSDP1 joins the gradients first, and then casts them."""
        joined = size * (settings.version == 1 and reduce_size != size)
        return int(elements * (joined + reduce_size + reduce_size / ranks))

    # In backward the next layer is prefetched, and the last one's reduction may still be under way. FSDP2 gathers into
    # a buffer, and copies out of it.
    found = Footprint(
        alone.weights // ranks,
        alone.optimizer // ranks,
        size,
        parameters.stored_size / ranks,
        buffers=int(gathered_size * (parameters.root + parameters.layer if settings.reshard else parameters.elements)),
        gathered_first=int(gathered_size * (parameters.root + parameters.layer)),
        layer_buffers=layer * settings.version * settings.reshard + reducing(parameters.layer_trained),
        root_buffers=reducing(parameters.root_trained),
        root_whole=True,
        step=alone.step // ranks,
    )
    if settings.offload:
        host = found.weights + found.optimizer + int(found.growth * parameters.trained)
        return replace(found, weights=0, optimizer=0, growth=0, step=0, host=host)
    return found
