"""The trained model's weights by name: whole on rank 0's host, or as copies on the meta device."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from liger_dist._internals.modules import whole_shape
from liger_dist.commands import quantised
from liger_dist.commands.train.engines import Engine
from liger_dist.commands.train.export import Export, Weights
from liger_dist.commands.train.job import Job
from liger_dist.layers.linear.paired import paired_weights


def entries(engine: Engine) -> Weights:
    """The state dict, without the scales that a quantised weight adds to it."""
    module = engine.unwrapped
    own = dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))
    return {name: it for name, it in module.state_dict(keep_vars=True).items() if name in own}


def adapter_entries(job: Job, engine: Engine) -> Weights:
    """The entries that PEFT may save: trained weights, buffers, and resized embeddings."""
    module = engine.unwrapped
    ends = (module.get_input_embeddings(), module.get_output_embeddings()) if job.model.embeddings else ()
    held = {parameter for end in ends for parameter in end.parameters()}
    found = entries(engine).items()
    return {name: it for name, it in found if it.requires_grad or not isinstance(it, nn.Parameter) or it in held}


def meta_copies(weights: Weights, engine: Engine) -> Weights:
    paired = paired_weights(engine.unwrapped)

    def on_meta(name: str, tensor: Tensor) -> Tensor:
        shape = paired[name].full_shape if name in paired else whole_shape(tensor)
        return torch.empty(shape, dtype=tensor.dtype, device="meta")

    return _copies(weights, on_meta)


def gathered(weights: Weights, engine: Engine, export: Export | None) -> Weights:
    """Every rank calls this, and the one with the `export` gets the values. No device ever holds the whole model."""
    paired = paired_weights(engine.unwrapped)

    def gather(name: str, tensor: Tensor) -> Tensor:
        with engine.gathered(tensor) as whole:
            if export is None:
                return tensor
            values = paired[name].dequantised(whole, whole.dtype) if name in paired else whole
            return values.detach().to(device="cpu", dtype=export.dtype_of(name), copy=True)

    return _copies(weights, gather)


def _copies(weights: Weights, copy: Callable[[str, Tensor], Tensor]) -> Weights:
    """Tied weights stay tied. One in 4 bits is handed on as it is, since each rank has all of it."""
    copies: dict[int, Tensor] = {}
    for name, tensor in weights.items():
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor if quantised.is_packed(tensor) else copy(name, tensor)
    return {name: copies[id(tensor)] for name, tensor in weights.items()}
