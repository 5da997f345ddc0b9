"""Watch which memory some code uses, and refuse what a replay would not repeat."""

import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from liger_dist._internals.autograd import DISPATCH_MODE, tensors_in, written_by
from liger_dist.ops._dispatch import kernels
from liger_dist.report import Declined

_Mode: Any = DISPATCH_MODE.value


class Watch(_Mode):
    """`made` has the storages that were allocated under it and still live, and `found` the others that it has seen.

    It takes the host several times longer for each Triton kernel if it `sees_launches`.
    """

    def __init__(self, device: torch.device, sees_launches: bool) -> None:
        super().__init__()
        self._device, self._sees_launches, self._launches = device, sees_launches, ExitStack()
        self.made, self.found = weakref.WeakSet[UntypedStorage](), set[weakref.ref[UntypedStorage]]()
        self.used = weakref.WeakSet[UntypedStorage]()  # all that an op or a kernel has been given

    def __enter__(self) -> "Watch":
        if self._sees_launches:
            self._launches.enter_context(kernels("ahead").intercepting(self._launch))
        return super().__enter__()

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        self._launches.close()

    def _launch(self, kernel: object, device: int, args: tuple[object, ...], settings: object) -> bool:
        self._read(it if isinstance(it, Tensor) else it.base for it in args if hasattr(it, "shape"))  # type: ignore[attr-defined]
        return False

    def _read(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self.used.add(storage := tensor.untyped_storage())
            if storage not in self.made and storage.nbytes() and tensor.device == self._device:
                self.found.add(weakref.ref(storage))

    def __torch_dispatch__(self, op: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if op.is_view and op is not torch.ops.aten.lift_fresh.default:
            return op(*args, **kwargs or {})
        if "c10d" in op.namespace:
            raise Declined("it talks to other ranks")
        if torch.Tag.data_dependent_output in op.tags:
            raise Declined("it reads a value of a tensor")
        given, kwargs = tensors_in((args, kwargs)), kwargs or {}
        self._check_devices(op, given)
        if any(it.untyped_storage() not in self.made for it in written_by(op, args, kwargs)):
            raise Declined("it changes a tensor that outlasts the call")
        self._read(given)
        result = op(*args, **kwargs)
        self._check_devices(op, results := tensors_in(result))
        here = (it.untyped_storage() for it in results if it.device == self._device)
        self.made.update(it for it in here if weakref.ref(it) not in self.found)
        return result

    def _check_devices(self, op: Any, tensors: list[Tensor]) -> None:
        """An op reads a number on the host as it is launched. Only SDPA, with its seed, knows better in a capture."""
        is_elsewhere = any(it.device != self._device and it.numel() and not it.is_meta for it in tensors)
        if is_elsewhere and "attention" not in op.name():
            raise Declined("it computes with a tensor on another device")
