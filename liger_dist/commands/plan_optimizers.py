"""What the optimizer of a flag or of a DeepSpeed JSON holds, for `liger-dist plan`."""

import torch
from torch import Tensor, nn

from liger_dist.engines.deepspeed_json import DeepSpeedJson
from liger_dist.engines.engine import COMPACT, Engine, Fsdp, Optimizer, Zero
from liger_dist.engines.optimizers import adafactor, eight_bit, muon

# DeepSpeed's own optimizers, by their fp32 tensors of state for each parameter.
_SLOTS = {"adam": 2, "adamw": 2, "muadam": 2, "muadamw": 2, "lamb": 2, "lion": 1, "adagrad": 1}


def optimizer_for(name: str | None, engine: Engine, model: nn.Module) -> Optimizer:
    flat = isinstance(engine, Zero) or (isinstance(engine, Fsdp) and engine.version == 1)
    size = 4 if isinstance(engine, Zero) else next(it for it in model.parameters() if it.requires_grad).element_size()
    if name == "muon" and flat:
        raise ValueError(
            "Muon needs matrices, which this engine flattens; use --engine fsdp2, or name it in a --config"
        )
    if name == "adamw-bf16" and isinstance(engine, Zero):
        raise ValueError("DeepSpeed keeps AdamW's state in fp32; leave out --optimizer, or choose another --engine")
    if name is None and isinstance(engine, Zero):
        return _of_file(engine.config, model)
    kinds = {"compact": COMPACT, "adamw-8bit": eight_bit(size), "adafactor": adafactor(size, flat)}
    return muon(1 - _adams_share(model)) if name == "muon" else kinds.get(name or "adamw", Optimizer())


def _of_file(file: DeepSpeedJson, model: nn.Module) -> Optimizer:
    """The optimizer that the file names, or fused AdamW if it names none."""
    name, settings = str(file.get("optimizer.type", "AdamW")), file.get("optimizer.params", {})
    if name.lower() == "muon":
        return Optimizer(_muon_slots(file, model))
    if name.lower() in _SLOTS:
        slots = _SLOTS[name.lower()] + bool(file.get("optimizer.params.amsgrad"))
        return Optimizer(slots, "all" if file.get("optimizer.params.torch_adam") else "none")
    return _measured(file, "SGD" if name.lower() == "musgd" else name, settings)


def _adams_share(model: nn.Module) -> float:
    """Of the trained weights, beside Muon."""
    trained = {name: it for name, it in model.named_parameters() if it.requires_grad}
    by_adam = [it for name, it in trained.items() if it.ndim < 2 or "embed" in name.lower() or "lm_head" in name]
    return sum(it.numel() for it in by_adam) / sum(it.numel() for it in trained.values())


def _muon_slots(file: DeepSpeedJson, model: nn.Module) -> float:
    """A matrix has a momentum in its gradient's type, and below stage 3 a copy of that. The rest get Adam."""
    share, size = _adams_share(model), file.dtype.itemsize
    if int(file.zero.stage) < 3:
        size *= 2
    elif file.get("communication_data_type"):
        size = 4 if file.get("communication_data_type") == "fp32" else 2
    return 2 * share + size / 4 * (1 - share)


def _measured(file: DeepSpeedJson, name: str, settings: dict[str, object]) -> Optimizer:
    """One of torch's takes a step on a flat tensor, as it does under ZeRO."""
    weight = nn.Parameter(torch.zeros(64))
    weight.grad = torch.ones(64)
    try:
        optimizer = getattr(torch.optim, name)([weight], **{key: it for key, it in settings.items() if it != "auto"})
        optimizer.step()
    except Exception as error:  # an unknown name, or a setting of a wrong type
        raise ValueError(
            f'{file.name}: the memory of the optimizer "{name}" cannot be worked out ({error}); '
            'correct the "optimizer" section, or remove it to plan for AdamW'
        ) from error
    state = [it for it in optimizer.state[weight].values() if isinstance(it, Tensor) and it.ndim]
    plain = isinstance(optimizer, torch.optim.SGD) or settings.get("fused")
    return Optimizer(sum(it.nbytes for it in state) / weight.nbytes, "none" if plain else "all")
