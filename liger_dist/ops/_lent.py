"""Constants of a loss that only its second derivative reads again."""

import weakref

from torch import Tensor

from liger_dist._internals.autograd import version


class Lent:
    """A tensor that has no gradient. Unlike a saved one it passes no hooks, and may come from inference mode.

    With `weakly`, its memory is freed as soon as nobody else holds that.
    """

    def __init__(self, name: str, tensor: Tensor, weakly: bool = False) -> None:
        self._name, self._alias, self._place = name, tensor.detach(), None
        self._version = None if tensor.is_inference() else version(tensor)
        if weakly and type(self._alias) is Tensor:
            storage = tensor.untyped_storage()
            self._storage, self._bytes = weakref.ref(storage), storage.nbytes()
            self._place = tensor.storage_offset(), tensor.shape, tensor.stride()
            if self._version is None:
                self._alias = tensor.new_empty(0)
            else:  # it still counts the changes
                self._alias.data = tensor.new_empty(0)

    def __call__(self) -> Tensor:
        if self._version is not None and version(self._alias) != self._version:
            raise RuntimeError(
                f"create_graph=True needs {self._name}, which changed in place after the forward; pass a clone"
            )
        if self._place is None:
            return self._alias
        storage = self._storage()
        if storage is None or storage.nbytes() != self._bytes:  # FSDP frees a weight by resizing its storage
            raise RuntimeError(
                f"create_graph=True needs {self._name}, which was freed after the forward; keep that unsharded until "
                "backward, or compute the logits and use `ops.jsd`"
            )
        return self._alias.new_empty(0).set_(storage, *self._place)
