"""The kinds of engine: what each shards, and what it holds on one rank's device, whatever the batch."""

from dataclasses import dataclass, replace
from typing import Literal

from liger_dist.engines.deepspeed_json import DeepSpeedJson
from liger_dist.ops import _adamw


@dataclass(frozen=True)
class Parameters:
    """The sizes of the whole model's parameters, in elements."""

    elements: int
    trained: int
    frozen_bytes: int
    stored_size: int  # bytes of a trained element, as the model holds it
    largest: int  # of one trained tensor
    layer: int  # in the largest layer
    layer_trained: int
    root: int  # outside the layers
    root_trained: int
    packed_bytes: int = 0  # of the 4-bit weights that no engine shards. The other sizes leave those out.
    trained_elsewhere: int = 0  # of the experts that other ranks have, which the other sizes leave out too
    frozen_bytes_elsewhere: int = 0


@dataclass(frozen=True)
class Optimizer:
    """What an optimizer holds. The defaults are those of fused Adam."""

    slots: float = 2  # tensors of state for each parameter, in its type
    temporaries: Literal["none", "all", "one by one"] = "none"
    copies: float = 2  # of the weight in hand, when it takes them one by one
    compact: bool = False  # whether it steps on bf16 weights, so that the engine keeps no fp32 copies

    def working(self, elements: int, largest: int) -> int:
        return {"none": 0, "all": elements, "one by one": int(self.copies * min(largest, elements))}[self.temporaries]


COMPACT = Optimizer(_adamw.BYTES / 2, compact=True)


@dataclass(frozen=True)
class Footprint:
    """The memory that an engine takes, in bytes."""

    weights: int
    optimizer: int  # state and master copies
    gradient_size: int  # of an element, as backward makes it
    growth: float  # what stays of it, once the engine has taken it
    standing_gradients: int = 0  # allocated for good
    buffers: int = 0  # through forward and backward
    gathered_first: int = 0  # the part of those that is there when the first layer starts
    layer_buffers: int = 0  # further buffers in a layer's backward
    root_buffers: int = 0  # further buffers at the end of backward
    root_whole: bool = False  # whether the head's gradient stays whole until the end of backward
    step: int = 0  # the optimizer's temporaries
    host: int = 0  # what is offloaded
    unhooked: bool = False  # whether the weights have no hooks in Python, so that a node may add to their gradients


@dataclass(frozen=True, kw_only=True)
class Engine:
    """No engine: one process has the whole model. The real engines derive from this."""

    optimizer: Optimizer = Optimizer()
    ranks: int = 1  # that share one copy of whatever is sharded

    @property
    def stage(self) -> int:
        """What it shards, as ZeRO counts: from 1 the optimizer's state, from 2 the gradients, and at 3 the weights."""
        return 0

    def footprint(self, parameters: Parameters) -> Footprint:
        found = self._footprint(parameters)
        if parameters.trained_elsewhere or parameters.frozen_bytes_elsewhere:
            found = self._with_all_experts(found, parameters)
        return replace(found, weights=found.weights + parameters.packed_bytes)

    def _with_all_experts(self, found: Footprint, own: Parameters) -> Footprint:
        """A rank gathers only its own experts. Of whatever is sharded, it still has its share of the whole model's."""
        trained, frozen = own.trained + own.trained_elsewhere, own.frozen_bytes + own.frozen_bytes_elsewhere
        whole = self._footprint(replace(own, trained=trained, frozen_bytes=frozen))
        whole = replace(whole, growth=whole.growth * trained / max(own.trained, 1))
        stages = ("optimizer", "step", "host"), ("growth",), ("weights", "standing_gradients")
        return replace(found, **{name: getattr(whole, name) for names in stages[: self.stage] for name in names})

    def _footprint(self, parameters: Parameters) -> Footprint:
        size, optimizer = parameters.stored_size, self.optimizer
        trained = parameters.trained * size
        step = optimizer.working(parameters.trained, parameters.largest) * size
        return Footprint(
            trained + parameters.frozen_bytes, int(optimizer.slots * trained), size, size, step=step, unhooked=True
        )


@dataclass(frozen=True)
class Ddp(Engine):
    gradients_are_views: bool  # of the buckets

    def _footprint(self, parameters: Parameters) -> Footprint:
        alone = super()._footprint(parameters)
        growth = 0 if self.gradients_are_views else alone.growth
        return replace(alone, growth=growth, standing_gradients=parameters.trained * parameters.stored_size)


@dataclass(frozen=True)
class Zero(Engine):
    config: DeepSpeedJson

    @property
    def stage(self) -> int:
        return int(self.config.zero.stage)

    def _footprint(self, parameters: Parameters) -> Footprint:
        zero, optimizer, ranks = self.config.zero, self.optimizer, self.ranks
        stage, trained, size = self.stage, parameters.trained, parameters.stored_size
        if stage == 0 and size == 4:
            return super()._footprint(parameters)
        offloads_state, offloads_weights = (
            it and it.device != "none" for it in (zero.offload_optimizer, zero.offload_param)
        )
        share = -(-trained // ranks) if stage else trained
        weights = trained * size + parameters.frozen_bytes
        state = int(4 * share * (1 + optimizer.slots))
        summed_size = 4 if self.config.get("data_types.grad_accum_dtype") == "fp32" else size
        bucket, contiguous = zero.reduce_bucket_size, zero.contiguous_gradients
        # The step works on an fp32 copy of its gradients, under ZeRO-3 a sub-group at a time.
        stepped = min(share, zero.sub_group_size + parameters.largest // ranks) if stage == 3 else share
        joined = stepped * summed_size * (stage == 3 and summed_size < 4)  # flattened first, and then widened
        step = 4 * stepped + max(joined, 4 * optimizer.working(stepped, stepped))
        if optimizer.compact:  # ZeRO-3 steps on the shards themselves, and the other stages on a copy
            state = int(size * share * ((stage < 3) + optimizer.slots))
            step = stepped * (size + 4 * (summed_size == 4))
        if stage < 2:
            flattened = min(bucket if stage else 5 * 10**8, trained) * size  # without ZeRO the bucket is no option
            found = Footprint(weights, state, size, summed_size, root_buffers=flattened, step=step)
        elif stage == 2:
            # A tensor that is larger than a bucket is reduced alone. Either way the slices are copied once more.
            in_flight = min(bucket, trained) * size
            buckets = (bucket * size if contiguous else in_flight) * (1 + zero.overlap_comm)
            found = Footprint(weights, state, size, summed_size / ranks, layer_buffers=buckets + in_flight, step=step)
            found = replace(found, root_buffers=buckets + max(in_flight, parameters.largest * size))
        else:
            # A weight that is needed again within the reuse distance stays gathered: half of it lies in forward.
            reused = min(zero.max_reuse_distance // 2, zero.max_live_parameters)
            gathered = reused + self.config.prefetched(parameters.layer) + max(2 * parameters.layer, parameters.largest)
            in_flight = int(min(max(bucket, parameters.largest), trained) * size * (1 + 1 / ranks))
            buffers = min(gathered, parameters.elements) * weights // parameters.elements
            # hpZ keeps a second copy of the weights, split among the ranks of one node.
            second = weights // zero.zero_hpz_partition_size * (zero.zero_hpz_partition_size > 1)
            weights //= ranks
            standing = share * summed_size * (not offloads_state) + bucket * size * contiguous
            found = Footprint(weights, state, size, 0, standing, buffers, 0, in_flight, in_flight, step=step)
            if offloads_weights:
                found = replace(found, weights=0, host=weights)
            found = replace(found, weights=found.weights + second)
        if stage and offloads_state:
            growth = found.growth if stage == 1 else 0
            stays = 1 - zero.offload_optimizer.ratio
            host = found.host + int((state + 4 * share) * (1 - stays))
            found = replace(found, optimizer=int(state * stays), growth=growth, step=int(step * stays), host=host)
        return found


@dataclass(frozen=True)
class Fsdp(Engine):
    """Each layer is a unit. The root's weights stay gathered from the start of forward to the end of backward."""

    version: int
    compute_size: int | None = None  # bytes of a gathered element, under mixed precision
    reduce_size: int | None = None
    reshard: bool = True  # after a layer's forward
    offload: bool = False
    no_sync: bool = False  # whether it accumulates whole gradients, in the type that they are reduced in

    @property
    def stage(self) -> int:
        return 3

    def _footprint(self, parameters: Parameters) -> Footprint:
        ranks, alone = self.ranks, super()._footprint(parameters)
        size = self.compute_size or parameters.stored_size
        reduce_size = self.reduce_size or size
        gathered_size = self.compute_size or alone.weights / parameters.elements
        if self.version == 1 and ranks == 1 and size == parameters.stored_size and not self.offload:
            gathered_size = 0  # the shard is the whole
        layer = int(parameters.layer * gathered_size)

        def reducing(elements: int) -> int:
            """The flat copy that is reduced, and the result. FSDP1 joins the gradients first, and then casts them."""
            joined = size * (self.version == 1 and reduce_size != size)
            return int(elements * (joined + reduce_size + reduce_size / ranks))

        # In backward the next layer is prefetched, and the last one's reduction may still be under way. FSDP2 gathers
        # into a buffer, and copies out of it.
        found = Footprint(
            alone.weights // ranks,
            alone.optimizer // ranks,
            size,
            parameters.stored_size / ranks,
            buffers=int(gathered_size * (parameters.root + parameters.layer if self.reshard else parameters.elements)),
            gathered_first=int(gathered_size * (parameters.root + parameters.layer)),
            layer_buffers=layer * self.version * self.reshard + reducing(parameters.layer_trained),
            root_buffers=reducing(parameters.root_trained),
            root_whole=True,
            step=alone.step // ranks,
        )
        if self.offload:
            host = found.weights + found.optimizer + int(found.growth * parameters.trained)
            found = replace(found, weights=0, optimizer=0, growth=0, step=0, host=host)
        return replace(found, growth=max(size, reduce_size)) if self.no_sync else found

    def footprint_with_whole_adapters(self, parameters: Parameters) -> Footprint:
        """Only the frozen weights are sharded. The gradients of the others are reduced in one flat copy."""
        frozen = self.footprint(replace(parameters, trained=0, layer_trained=0, root_trained=0))
        whole = Engine(optimizer=self.optimizer)._footprint(replace(parameters, frozen_bytes=0))
        return replace(
            whole,
            weights=whole.weights + frozen.weights,
            step=max(whole.step, whole.weights),
            buffers=frozen.buffers,
            gathered_first=frozen.gathered_first,
            layer_buffers=frozen.layer_buffers,
        )
