"""Give an attention module's own code our RoPE, and our attention within documents."""

import dis
import inspect
import re
from collections.abc import Callable
from types import FunctionType
from typing import Any

from liger_dist.layers.attention import images
from liger_dist.layers.attention.documents import Registry
from liger_dist.layers.attention.rope import OTHER_INPUTS, RopeCall, signature_of
from liger_dist.patches.rebind import Rebinding
from liger_dist.probe.samples import isolated
from liger_dist.report import Declined

_NAMED_ROPE = re.compile(r"apply.*(rot|rope)")


class Rebound(Rebinding):
    def __init__(self, stock: FunctionType) -> None:
        super().__init__(stock)
        self.calls: dict[str, RopeCall] = {}
        self.refusal: str | None = None
        for name in self.names:
            if signature := signature_of(function := self.scope[name]):
                call = RopeCall(function, signature, viewed=_views_after(self.chain[-1], name))
                if (reason := isolated(call.refusal)) is None:
                    self.calls[name] = call
                elif _NAMED_ROPE.search(name):
                    self.refusal = f"`{name}`: {reason}"
            elif callable(function) and _NAMED_ROPE.search(name):
                self.refusal = f"`{name}`: {OTHER_INPUTS}"
        self._copies: dict[tuple[bool, bool], Callable[..., Any] | None] = {}
        self.for_images = images.replacements(self)
        self.parameters = [*inspect.signature(self.chain[-1]).parameters][1:]

    def forward(self, with_rope: bool, within_images: bool = False) -> Callable[..., Any] | None:
        """None if there can be no copy."""
        if (key := (with_rope, within_images)) not in self._copies:
            found = {name: self.scope[name] for name in self.names}
            usual = {name: Registry(it) for name, it in found.items() if hasattr(type(it), "get_interface")}
            registries = (within_images and self.for_images) or usual
            try:
                self._copies[key] = self.copy({**registries, **(self.calls if with_rope else {})})
            except Declined as reason:
                self._copies[key], self.refusal = None, str(reason)
        return self._copies[key]


rebound = Rebound.of


def _views_after(forward: FunctionType, name: str) -> bool:
    """Whether `forward` calls some tensor's `view` further down than its first use of `name`."""
    used = [step.argval for step in dis.get_instructions(forward) if step.opcode in dis.hasname]
    return name not in used or not {"view", "view_as"}.isdisjoint(used[used.index(name) :])
