"""Frozen FP8 weights in a form that DeepSpeed and FSDP can shard.

Those engines cast every floating parameter to their own type, which would double the weights and round their scales.
So two e4m3 values are held as one bf16, and the scales as the bits of an integer buffer. No such pair is a NaN in
bf16, so it also survives a cast to fp32 and back.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from liger_dist._internals.modules import buffers, own_tensor, parameters
from liger_dist.ops._float8 import E4M3, Blocks

BlockSize = tuple[int, int]
DEQUANTISE = 'load the model dequantised, with "dequantize": true in its quantization_config'


class PairedLinear(nn.Linear):
    """Its `weight` has the shape (outputs, inputs / 2). Its own forward dequantises that for each call."""

    block_size: BlockSize  # the weights that share a scale
    scale_bits: Tensor

    @property
    def full_shape(self) -> tuple[int, int]:
        return self.out_features, self.in_features

    def dequantised(self, pairs: Tensor, dtype: torch.dtype) -> Tensor:
        """`pairs` is the whole of its weight, as an engine has gathered it."""
        return blocks_of_pairs(pairs, self.scale_bits, self.block_size).dequantised(dtype)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.dequantised(self.weight, input.dtype), self.bias)


def blocks_of_pairs(pairs: Tensor, scale_bits: Tensor, size: BlockSize) -> Blocks:
    if pairs.dtype == torch.float16:
        raise fp16_error()
    return Blocks(pairs.detach().to(torch.bfloat16).view(E4M3), scale_bits.view(torch.float32), size)


def fp16_error() -> RuntimeError:
    return RuntimeError(f"weights in FP8 do not survive an engine's cast to fp16; train in bf16, or {DEQUANTISE}")


def hold_in_pairs(linear: nn.Module, blocks: Blocks, dtype: torch.dtype) -> None:
    """Turn `linear` into a `PairedLinear` with this weight. `dtype` is that of the frozen weights beside it."""
    if dtype == torch.float16:
        raise fp16_error()
    pairs = blocks.values.detach().contiguous().view(torch.bfloat16).to(dtype)
    for name in {*parameters(linear), *buffers(linear)} - {"weight", "bias"}:
        delattr(linear, name)
    linear.__class__ = PairedLinear
    if (weight := own_tensor(linear, "weight")).is_meta:
        linear.weight = nn.Parameter(pairs, requires_grad=False)
    else:  # an optimizer may hold this parameter, and would keep the whole of a replaced one alive
        weight.requires_grad_(False).data = pairs
    linear.register_buffer("scale_bits", blocks.scales.detach().contiguous().view(torch.int32), persistent=False)
    vars(linear)["block_size"] = blocks.size


def empty_blocks(linear: nn.Module, size: BlockSize) -> Blocks:
    """The weight of a plain Linear as `Blocks` with no values, for a model that is filled in later."""
    rows, columns = own_tensor(linear, "weight").shape
    scales = torch.empty(-(-rows // size[0]), -(-columns // size[1]), dtype=torch.float32)
    return Blocks(torch.empty(rows, columns, dtype=E4M3, device="meta"), scales, size)


def paired_weights(model: nn.Module) -> dict[str, PairedLinear]:
    """The Linears that are held in pairs, by the names of their weights."""
    return {f"{name}.weight": it for name, it in model.named_modules() if isinstance(it, PairedLinear)}
