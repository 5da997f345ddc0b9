"""The hooks that fuse a process's models, for `liger-dist run` and for `liger_dist.install`."""

from collections.abc import Mapping

from liger_dist.config import Config, entry_for

_installed: list[Config] = []


def install(config: Config | Mapping[str, object] | bool | None = None, **options: object) -> None:
    """In this process, do what `liger-dist run --fuse` does, with options as for `apply`. Call it before models load.

    It is for workers that others start, as Ray does. A second call with the same options does nothing.
    """
    install_hooks(Config.parse(config, **options))


def install_hooks(default: Config | None) -> None:
    """With no `default`, only a DeepSpeed entry or the script's own `apply` fuses a model."""
    from liger_dist import compat, deepspeed, fsdp
    from liger_dist.integrations import first_step

    if default is not None and _installed:
        if default != _installed[0]:
            raise ValueError(
                f"this process already fuses its models with the options {entry_for(_installed[0])}; give the same "
                "ones, or call `liger_dist.apply` on the model that needs others"
            )
        return
    for hooks in (deepspeed, fsdp, compat):
        hooks.install_with(default)
    if default is not None:
        first_step.install_with(default)
        _installed.append(default)
