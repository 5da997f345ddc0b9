"""Dropout that keeps a seed and no mask, inside an adapter's products."""

from typing import NamedTuple

import torch
from torch import Tensor

from liger_dist.ops._dispatch import kernels, math_dtype, on_triton
from liger_dist.ops._head import add_product

_BITS = 0xFFFFFFFF


class Dropout(NamedTuple):
    """Of the rows from number `first` on. The mask is a hash of the seeds, the row's number and the column."""

    first: int
    row_seed: int
    column_seed: int
    threshold: int  # of 2 ** 31: the probability
    gain: float

    @classmethod
    def draw(cls, probability: float, device: torch.device) -> "Dropout":
        """From the device's generator, which a checkpoint restores, and with no wait for it."""
        if device.type == "cuda":
            generator = torch.cuda.default_generators[device.index]
            seed = hash((generator.initial_seed(), offset := generator.get_offset()))
            generator.set_offset(offset + 4)
        else:
            seed = int(torch.randint(2**62, (), device="cpu"))
        return cls(0, seed & _BITS >> 1, seed >> 31 & _BITS >> 1, int(probability * 2**31), 1 / (1 - probability))

    def __call__(self, x: Tensor) -> Tensor:
        """In plain PyTorch, for a matrix, and without the gain."""
        rows = _key(torch.arange(self.first, self.first + len(x), device=x.device), self.row_seed)
        mixed = (rows[:, None] ^ _key(torch.arange(x.shape[1], device=x.device), self.column_seed)).mul_(0x7FEB352D)
        mixed = mixed.bitwise_and_(_BITS).bitwise_xor_(mixed >> 15).mul_(0x2C1B3C6D).bitwise_and_(_BITS)
        return x.masked_fill(mixed < 2 * self.threshold, 0)

    def project(self, x: Tensor, a: Tensor, low: Tensor) -> None:
        """`low = dropout(x) @ a.T`"""
        if on_triton(x):
            kernels("dropout").project(_adjacent(x), a.contiguous(), low, *self)
            return
        for part, rows in self._parts(x):
            low[rows].addmm_(part(x[rows]), a.T, beta=0, alpha=self.gain)

    def collect(self, x: Tensor, low: Tensor) -> Tensor:
        """`low.T @ dropout(x)`"""
        if on_triton(x):
            return kernels("dropout").collect(_adjacent(x), low, *self)
        total = x.new_zeros(low.shape[1], x.shape[1], dtype=math_dtype(x))
        for part, rows in self._parts(x):
            add_product(total, low[rows].T, part(x[rows]), False, self.gain)
        return total

    def spread(self, out: Tensor, a: Tensor, low: Tensor, add: bool) -> None:
        """`out = dropout(low @ a)`, or with `add`, `+=`."""
        if on_triton(out) and out.stride(1) == 1:
            kernels("dropout").spread(out, a.contiguous(), low, add, *self)
            return
        for part, rows in self._parts(out):
            (out[rows] if add else out[rows].zero_()).add_(part(low[rows] @ a), alpha=self.gain)

    def _parts(self, x: Tensor) -> list[tuple["Dropout", slice]]:
        """So few rows at a time that the hash's integers stay small beside `x`."""
        step = max(min(2**20 // x.shape[1], len(x) // 16), 2**10 // x.shape[1], 1)
        return [(self.after(start), slice(start, start + step)) for start in range(0, len(x), step)]

    def after(self, rows: int) -> "Dropout":
        return self._replace(first=self.first + rows) if rows else self


def _key(place: Tensor, seed: int) -> Tensor:
    x = (place * 0x61C88647 + seed) & _BITS
    x = (x ^ x >> 16) * 0x85EBCA6B & _BITS
    x = (x ^ x >> 13) * 0xC2B2AE35 & _BITS
    return x ^ x >> 16


def _adjacent(x: Tensor) -> Tensor:
    return x if x.stride(1) == 1 else x.contiguous()
