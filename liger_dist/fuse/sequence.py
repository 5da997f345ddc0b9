"""Sequence parallelism: DeepSpeed's Ulysses, and torch's context parallelism.

Both throw the model's mask away, so with SDPA they would attend across documents and beyond windows, and say nothing.
"""

import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from liger_dist._home import home
from liger_dist._internals.autograd import never_compiled, version
from liger_dist._internals.parallel import context_parallel_group, ulysses
from liger_dist._shadow import shadowed
from liger_dist.layers.attention.documents import check_options
from liger_dist.memory.policy import current_policy
from liger_dist.ops._attention import Pattern, attend
from liger_dist.ops._documents import Documents
from liger_dist.patches.patch import Patch, patch_of
from liger_dist.report import Declined, explain
from liger_dist.tokens import masks
from liger_dist.tokens.positions import starts


class SplitCall:
    """One call of a model whose sequence is split. It takes the place of a `Trunk`, and no mask is built."""

    asked = False

    def __init__(self, group: Any, exchange: "_Exchange | None") -> None:
        self._group, self._exchange, self._windows = group, exchange, set[int]()

    @classmethod
    def of(cls, patch: Patch) -> "SplitCall | None":
        if (group := context_parallel_group()) is not None:
            return cls(group, None)
        if (attention := ulysses(patch.module)) is None or (attention.disable_in_eval and not patch.module.training):
            return None
        exchange = patch_of(attention, _Exchange) or _Exchange(attention).install()
        if patch not in exchange.models:
            exchange.owners.update(dict.fromkeys(patch.module.modules(), weakref.ref(patch)))
            exchange.models.add(patch)
        return cls(attention.process_group, exchange)

    def run(self, forward: Callable[[], Any], positions: Any) -> Any:
        masks.watch_masks()
        if (outer := masks.thread.maker) is None:
            _thread.windows = set()
            if self._exchange is None and isinstance(positions, Tensor):
                self._refuse_documents(positions)
        masks.thread.maker = self
        try:
            output = forward()
        finally:
            masks.thread.maker = outer
        if self._windows - _thread.windows:
            raise RuntimeError(
                f"Ulysses cannot attend within this model's chunks of {min(self._windows)} tokens; "
                "keep sequences that short, or do without sequence parallelism"
            )
        return output

    def defer(self, mask: masks.Mask) -> Any:
        if mask.backend != "flash":
            try:
                mask.check()
            except Declined as reason:
                raise RuntimeError(f"a sequence cannot be split among ranks: {reason}") from None
        if mask.padding is not None and bool((mask.padding[:, 1:] > mask.padding[:, :-1]).any()):
            raise RuntimeError("sequence parallelism ignores the attention mask, so pad on the right, or pack the rows")
        if mask.window is not None and mask.window < mask.shape[1] * self._group.size():
            if self._exchange is None:
                raise RuntimeError(
                    f"context parallelism cannot attend within a window of {mask.window} tokens; use Ulysses"
                )
            self._windows.add(mask.window)
        return None

    def _refuse_documents(self, positions: Tensor) -> None:
        """A rank's own positions jump in any case, since it has a part from each half of the sequence."""
        firsts = (positions.flatten(0, -2)[0 if positions.ndim > 2 else slice(None)] == 0).sum(-1).reshape(-1)
        dist.all_reduce(firsts, group=self._group)
        if firsts.max() > 1:
            raise RuntimeError(
                "context parallelism cannot keep the documents of a packed row apart; use DeepSpeed's Ulysses, "
                "or pass one document a row"
            )


class _Thread(threading.local):
    windows: set[int] = set()  # noqa: RUF012 - that attention has been given, in the model's present call


_thread = _Thread()


class _Exchange(Patch):
    """The forward of Ulysses' attention. All models share that, and for one that is not fused it does as before."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.models = weakref.WeakSet[Patch]()
        self.owners = weakref.WeakKeyDictionary[nn.Module, Any]()
        self._last: tuple[Any, int, Documents | None] = lambda: None, 0, None

    @never_compiled
    def __call__(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        owner = self.owners[module]() if module in self.owners else None
        if owner is None or owner.removed:
            return self.stock(module, *args, **kwargs)
        _thread.windows.add(kwargs.get("sliding_window"))  # type: ignore[arg-type]
        inner: Any = self.module.attn
        policy = current_policy()
        if home(inner) == "transformers.integrations.sdpa_attention" and (
            module.training or not self.module.disable_in_eval
        ):
            inner = partial(self._attend, inner, owner.fusion.config.attention, kwargs.get("position_ids"))
        with shadowed(self.module, "attn", inner):
            call = partial(self.stock, module, *args, **kwargs)
            return call() if policy is None else (policy.once(lambda: call()[0], args[0].device), None)

    def _attend(self, sdpa: Any, allowed: bool, own: Any, module: nn.Module, *args: Any, **options: Any) -> Any:
        """Between the two all-to-alls: some heads of the whole sequence. `own` are this rank's positions."""
        (rows, _, length, size), window = args[0].shape, options.get("sliding_window")
        if self._last[0]() is not own or own.is_inference() or self._last[1] != version(own):  # once for all layers
            firsts = starts(options["position_ids"].expand(rows, length)).flatten().nonzero()[:, 0].tolist()
            found = Documents.of([*firsts, rows * length], own.device)
            self._last = weakref.ref(own), 0 if own.is_inference() else version(own), found
        documents: Any = self._last[2]
        if documents.longest == length and len(documents.bounds) == rows + 1 and (window or length) >= length:
            return sdpa(module, *args, **options)
        try:
            if not allowed:
                raise Declined('"attention" is off', "turn it on")
            check_options(options)
            if options.get("dropout"):  # its masks would be alike on ranks that have other heads
                raise Declined("attention has dropout", "set that to 0")
            if options.get("is_causal", getattr(module, "is_causal", True)) is False:
                raise Declined("attention is not causal")
        except Declined as reason:
            what = "Under Ulysses SDPA would ignore windows and documents, and nothing can take its place"
            raise RuntimeError(
                explain(what, reason, " or ".join(filter(None, (reason.remedy, "use FlashAttention"))))
            ) from None
        q, k, v = (x.to(args[2].dtype).transpose(1, 2).flatten(0, 1) for x in args[:3])
        pattern = Pattern(documents, float(options.get("scaling") or size**-0.5), window=window)
        return attend(q, k, v, None, pattern)[0].unflatten(0, (rows, length)), None
