"""FSDP: wrap each layer, keep a tied head with its embedding, and fuse the model."""

import functools
from collections import Counter
from collections.abc import Callable
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from liger_dist._imports import when_imported
from liger_dist._internals.autograd import at_end_of_backward
from liger_dist._internals.engines import FSDP2_STATE, fsdp1_takes_a_mixture, is_fsdp
from liger_dist._internals.modules import children, parameters
from liger_dist._types import Kwargs
from liger_dist.config import Config
from liger_dist.fuse.apply import apply_once, report_of
from liger_dist.fuse.sample_batch import media_in
from liger_dist.head.call import is_task_model
from liger_dist.layers.linear.eight_bit_models import pair_eight_bits, pair_under_wrappers
from liger_dist.ops._packed import Packed
from liger_dist.probe.stacks import layers
from liger_dist.report import say

__all__ = ["auto_wrap_policy", "shard"]

_TOWER_INPUTS = "pixel_values", "input_features"


def auto_wrap_policy(model: nn.Module) -> Callable[..., bool]:
    """Fuse `model`, unless `apply` has been called on it, and return a policy for `FullyShardedDataParallel`.

    Each layer is a unit; the embedding and the head stay in the root, so they may be tied. FSDP1 flattens a unit's
    parameters into one, so where only some are trained (LoRA, a frozen trunk) those are wrapped apart.
    """
    from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy

    apply_once(model)
    pair_eight_bits(model)
    units, shared = units_of(model), _shared(model)
    rest = set(model.parameters()) - {parameter for unit in units for parameter in unit.parameters()}
    apart = [leaf for unit in units for leaf in _minority(unit, set(unit.parameters()), shared)]
    # A tower's leaves are units only where FSDP1 leaves no other way: a rank with no images never calls them.
    optional = {parameter for module in _optional_modules(model) for parameter in module.parameters(recurse=False)}
    in_root = _minority(model, rest, shared | optional)
    always, if_need_be = {*units, *apart, *in_root}, set(() if in_root else _minority(model, rest, shared))

    def is_unit(module: nn.Module) -> bool:
        if module in always or module not in if_need_be or fsdp1_takes_a_mixture():
            return module in always
        if not optional.isdisjoint(module.parameters()):
            watch_media()
        return True

    @functools.cache
    def watch_media() -> None:
        model.register_forward_pre_hook(_refuse_uneven_media, with_kwargs=True)

    return functools.partial(lambda_auto_wrap_policy, lambda_fn=is_unit)


def _refuse_uneven_media(model: nn.Module, _: object, arguments: Kwargs) -> None:
    """Parts of a tower are units of FSDP1, so a rank that calls it would wait for one that does not."""
    unit: Any = next(it for it in model.modules() if is_fsdp(it, "FullyShardedDataParallel"))
    if unit.sharding_strategy.name == "NO_SHARD" and not torch.is_grad_enabled():  # it has no collective
        return
    count = sum(len(arguments[name]) > 0 for name in media_in(arguments) if name.startswith(_TOWER_INPUTS))
    extremes = torch.tensor([count, -count], device=unit.compute_device)
    dist.all_reduce(
        extremes, dist.ReduceOp.MAX, None if "HYBRID" in unit.sharding_strategy.name else unit.process_group
    )
    if extremes.sum():
        raise RuntimeError(
            "only some ranks have images or audio in this batch, and FSDP1 would hang, since it has had to shard the "
            "tower's trained weights apart from its frozen ones; pass use_orig_params=True, or use FSDP2"
        )


def shard(model: nn.Module, **fully_shard_options: Any) -> nn.Module:
    """Fuse `model`, unless `apply` has been called on it, and `fully_shard` each layer, then the root. Returns it."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if not dist.is_initialized():
        raise RuntimeError("shard needs a process group; start with torchrun, and call init_process_group() first")
    apply_once(model)
    pair_eight_bits(model)
    if fully_shard_options.get("mesh") is None:
        on_gpu = "nccl" in dist.get_backend() or any(parameter.is_cuda for parameter in model.parameters())
        on_gpu = torch.cuda.is_available() and (on_gpu or dist.get_backend() != "gloo")
        fully_shard_options["mesh"] = init_device_mesh("cuda" if on_gpu else "cpu", (dist.get_world_size(),))
    if packed := {it for it in model.parameters() if isinstance(it, Packed)}:  # whose shards would be at full size
        fully_shard_options["ignored_params"] = packed | (fully_shard_options.get("ignored_params") or set())
    for unit in (*units_of(model), model):
        fully_shard(unit, **fully_shard_options)
    if users := [
        (it, name) for it in _optional_modules(model) for name, own in parameters(it).items() if own is not None
    ]:
        model.register_forward_hook(
            functools.partial(_agree_on_gradients, users, fully_shard_options["mesh"]), prepend=True
        )
    return model


def _agree_on_gradients(
    users: list[tuple[nn.Module, str]], mesh: Any, _: nn.Module, __: object, output: object
) -> None:
    """FSDP2 reduces the gradients that a rank has, joined in one buffer. So where only some ranks have run a tower, the
    others need zeros for it. A parameter that no rank has used keeps no gradient, as it does unsharded."""
    trained = [it for module, name in users if (it := parameters(module)[name]).requires_grad]  # the gathered ones

    def fill() -> None:
        present = torch.tensor([it.grad is not None for it in trained], dtype=torch.int32, device=mesh.device_type)
        for group in mesh.get_all_groups():
            dist.all_reduce(present, dist.ReduceOp.MAX, group)
        for parameter in compress(trained, present.tolist()):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    if trained and mesh.size() > 1 and torch.is_grad_enabled():
        at_end_of_backward(output, fill)  # before FSDP's own callback, which reduces the root's


def install_with(config: Config | None) -> None:
    """Fuse every model that is given to FSDP1, FSDP2 or DDP from now on. Without a config, only say how to."""
    hint = functools.cache(say)

    def hook(owner: type, method: str, modules_of: Callable[..., tuple[nn.Module, ...]]) -> None:
        original = getattr(owner, method)

        @functools.wraps(original)
        def fuse_first(self: Any, *args: Any, **kwargs: Any) -> Any:
            # Layers are wrapped by the same calls, before or after the model that holds them.
            for module in modules_of(*args, **kwargs):
                if not any(map(is_task_model, module.modules())):
                    continue
                if config is not None or report_of(module):
                    apply_once(module, config)
                else:
                    hint("liger-dist: nothing is fused, for lack of a DeepSpeed config; pass --fuse to the launcher")
            return original(self, *args, **kwargs)

        setattr(owner, method, fuse_first)

    def hook_both(fsdp: Any) -> None:
        hook(fsdp.FullyShardedDataParallel, "__init__", lambda module, *_, **__: (module,))
        if FSDP2_STATE:
            hook(FSDP2_STATE.value, "init", lambda modules, *_, **__: modules)

    def hook_accelerate(accelerate: Any) -> None:
        # Before it wraps the forward in autocast: to undo that, it needs its own wrapper to be the outermost.
        def to_train(model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> tuple[Any, ...]:
            return () if evaluation_mode else (model,)

        hook(accelerate.Accelerator, "prepare_model", to_train)
        if config is not None and (config.compact_optimizer or config.fp8):  # both act before FSDP2 casts the weights
            hook(
                accelerate.Accelerator,
                "prepare",
                lambda *given, **_: tuple(it for it in given if isinstance(it, nn.Module)),
            )

    pair_under_wrappers()  # first, so that it runs after the model has been fused
    when_imported("torch.distributed.fsdp", hook_both)
    when_imported("accelerate.accelerator", hook_accelerate)
    hook(nn.parallel.DistributedDataParallel, "__init__", lambda module, *_, **__: (module,))


def units_of(model: nn.Module) -> list[nn.Module]:
    """The layers, except those that share a parameter with another part: only a unit round both can hold that. And
    except a tower's, which a rank with no images would never gather, while the others waited for it."""
    everywhere, optional = _uses(model), set(_optional_modules(model))
    found = dict.fromkeys(layer for _, layer in layers(model) if layer not in optional)
    return [layer for layer in found if all(everywhere[p] == uses for p, uses in _uses(layer).items())]


def _optional_modules(model: nn.Module) -> list[nn.Module]:
    """Of a language model with towers for images or sound: all that lies outside its decoder and its head."""
    outer: Any = next((it for it in model.modules() if hasattr(type(it), "get_decoder")), None)
    if outer is None or outer.config.is_encoder_decoder or outer.config.get_text_config() is outer.config:
        return []
    always = {
        it for part in (outer.get_decoder(), outer.get_output_embeddings()) if part is not None for it in part.modules()
    }
    return [module for module in outer.modules() if module not in always]


def _uses(module: nn.Module) -> Counter[nn.Parameter]:
    return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))


def _shared(model: nn.Module) -> set[nn.Parameter]:
    return {parameter for parameter, uses in _uses(model).items() if uses > 1}


def _minority(unit: nn.Module, own: set[nn.Parameter], shared: set[nn.Parameter]) -> list[nn.Module]:
    """The leaves to take out of `unit`, so that the rest of `own` is all trained or all frozen."""
    if len({parameter.requires_grad for parameter in own}) < 2:
        return []
    leaves = [module for module in unit.modules() if not children(module) and parameters(module)]
    for trained in (True, False):
        wanted = {parameter for parameter in own if parameter.requires_grad == trained}
        chosen = [leaf for leaf in leaves if set() < set(leaf.parameters()) <= wanted - shared]
        if {parameter for leaf in chosen for parameter in leaf.parameters()} == wanted:
            return chosen
    return []  # FSDP1 then asks for use_orig_params=True, which handles the mixture
