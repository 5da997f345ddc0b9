"""AdamW for bf16 weights, with about 3 bytes of state each."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.adamw import adamw

from liger_dist.ops import _adamw
from liger_dist.ops._adamw import FORMAT_KEY

__all__ = ["CompactAdamW"]

_FORMAT = 1
_SAVED = ("correction", "exp_avg_ratio", "exp_avg_sq")
_HELD = ("correction", "ratio", "square", "grid")
_Group = dict[str, Any]


class CompactAdamW(torch.optim.Optimizer):
    """AdamW in which a bf16 weight has an 8-bit correction and two 8-bit moments. fp32 weights get AdamW's own state.

    `state_dict` has each element's state in the weight's shape, on the host, so it can be sharded in any other way.
    """

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[_Group],
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, FORMAT_KEY: _FORMAT}
        )

    def add_param_group(self, param_group: _Group) -> None:
        _settings(self.defaults | param_group)
        super().add_param_group(param_group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        work = [(_settings(group), _with_gradients(group)) for group in self.param_groups]  # an error changes nothing
        for settings, weights in work:
            self._step_compact([it for it in weights if it.dtype == torch.bfloat16], settings)
            self._step_exact([it for it in weights if it.dtype != torch.bfloat16], *settings)
        return loss

    def _step_compact(self, weights: list[Tensor], settings: tuple[float, ...]) -> None:
        launches = defaultdict(list)
        for weight in weights:
            state, local = self.state[weight], _local(weight)
            if not state:
                state.update(zip(_HELD, _adamw.State.zeros(local), strict=True), step=0)
            part = local, _local(_gradient(weight)), _compact(state)
            if (state["correction"].shape, state["correction"].device) != (local.shape, local.device):
                raise RuntimeError(
                    "a weight has been moved or resized since CompactAdamW made its state; "
                    "build the optimizer after the model is sharded and on its device"
                )
            state["step"] += 1
            if local.numel():
                launches[local.device, state["step"]].append(part)
        for (_, count), parts in launches.items():
            _adamw.step(parts, count, _adamw.Numbers.of(count, *settings))
        torch.autograd.graph.increment_version(weights)  # which the kernel's writes do not

    def _step_exact(
        self, weights: list[Tensor], lr: float, beta1: float, beta2: float, eps: float, decay: float
    ) -> None:
        launches = defaultdict(list)
        for weight in weights:
            if not (state := self.state[weight]):
                state.update(empty_state(self, weight))
            state["step"] = state["step"].to(weight.device)
            tensors = weight, _gradient(weight), state["exp_avg"], state["exp_avg_sq"], state["step"]
            launches[weight.device].append([*map(_local, tensors)])
        for parts in launches.values():
            local, gradients, means, squares, steps = map(list, zip(*parts, strict=True))
            broken = (~torch.nn.utils.get_total_norm(gradients).isfinite()).float().to(local[0].device)
            settings: Any = {"beta1": beta1, "beta2": beta2, "lr": lr, "weight_decay": decay, "eps": eps}
            settings |= {"amsgrad": False, "maximize": False}
            adamw(local, gradients, means, squares, [], steps, fused=True, found_inf=broken, **settings)

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        for key, weight in self._weights_by_key(saved).items():
            if "grid" in (state := saved["state"].get(key, ())):
                values = (_sharded_like(weight, it) for it in _adamw.unpack(_compact(state)))
                saved["state"][key] = dict(zip(_SAVED, values, strict=True), step=torch.tensor(float(state["step"])))
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for found in {group.get(FORMAT_KEY) for group in state_dict["param_groups"]} - {_FORMAT}:
            raise ValueError(
                f"this state of CompactAdamW has format {found}, and this release reads {_FORMAT}; upgrade liger-dist"
                if found
                else "this state was saved by another optimizer than CompactAdamW; resume with that one"
            )
        states, weights = dict(state_dict["state"]), self._weights_by_key(state_dict)
        compact = {}
        for key, weight in weights.items():
            if states.get(key) and ("correction" in states[key]) != (weight.dtype == torch.bfloat16):
                raise ValueError(
                    f"the state of weight {key} was not saved for {weight.dtype}; load the model as it was"
                )
            if "correction" in states.get(key, ()):
                compact[weight] = state = states.pop(key)
                if (shape := _local(state["correction"]).shape) != (own := _local(weight).shape):
                    raise ValueError(
                        f"the state of weight {key} has the shape {tuple(shape)}, and the weight {tuple(own)}; "
                        "load it into the same model, sharded alike, or through torch.distributed.checkpoint"
                    )
        # torch would cast all of it to the weights' type on their device, which takes twice the state's memory.
        super().load_state_dict(state_dict | {"state": states})
        for weight, state in compact.items():
            correction, ratio, square = (_local(state[name]) for name in _SAVED)
            packed = _adamw.pack(correction, ratio, square, _local(weight))
            self.state[weight] = dict(zip(_HELD, packed, strict=True), step=int(state["step"]))

    def _weights_by_key(self, saved: dict[str, Any]) -> dict[object, Tensor]:
        """Returns no weights if the groups do not match, and torch then says what is wrong."""
        keys, weights = ([it["params"] for it in groups] for groups in (saved["param_groups"], self.param_groups))
        if [*map(len, keys)] != [*map(len, weights)]:
            return {}
        return {key: it for pair in zip(keys, weights, strict=True) for key, it in zip(*pair, strict=True)}


def empty_state(optimizer: torch.optim.Optimizer, weight: Tensor) -> dict[str, Tensor]:
    """The entry in `state_dict` of `CompactAdamW`, or of torch's AdamW, that stands for a weight with no step yet."""
    weight = weight.detach()
    if isinstance(optimizer, CompactAdamW) and weight.dtype == torch.bfloat16:
        moments = {name: _sharded_like(weight, torch.zeros_like(_local(weight), device="cpu")) for name in _SAVED}
    else:
        moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
    return moments | {"step": torch.zeros(())}


def _settings(group: _Group) -> tuple[float, ...]:
    """The rate, the betas, eps and the decay."""
    for name in ("amsgrad", "maximize"):
        if group.get(name):
            raise ValueError(f"CompactAdamW has no {name}; leave it out, or use torch.optim.AdamW")
    if len(group["betas"]) != 2 or not all(0 <= it < 1 for it in group["betas"]):
        raise ValueError(f"betas must be two numbers from 0 to below 1, not {group['betas']}")
    for name in ("lr", "eps", "weight_decay"):
        if not 0 <= group[name] < math.inf:
            raise ValueError(f"{name} must be a finite number of 0 or more, not {group[name]}")
    return tuple(map(float, (group["lr"], *group["betas"], group["eps"], group["weight_decay"])))


def _with_gradients(group: _Group) -> list[Tensor]:
    weights = [it for it in group["params"] if it.grad is not None]
    for weight in weights:
        if weight.dtype not in (torch.bfloat16, torch.float32, torch.float64):
            raise TypeError(f"CompactAdamW cannot train a weight of {weight.dtype}; load the model in bf16 or fp32")
        if weight.grad.is_sparse:
            raise TypeError("CompactAdamW takes no sparse gradient; build the embedding with sparse=False")
    return weights


def _gradient(weight: Any) -> Tensor:
    """The gradient, sharded as the weight is. Under tensor parallelism it may come as each rank's term of a sum."""
    gradient = weight.grad
    if isinstance(gradient, DTensor) and gradient.placements != weight.placements:
        return gradient.redistribute(placements=weight.placements)
    return gradient


def _compact(state: dict[str, Any]) -> _adamw.State:
    return _adamw.State(*(state[name] for name in _HELD))


def _local(tensor: Any) -> Tensor:
    """This rank's part."""
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def _sharded_like(weight: Tensor, local: Tensor) -> Tensor:
    if not isinstance(weight, DTensor):
        return local
    return DTensor.from_local(
        local, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride()
    ).cpu()
