"""`liger-dist env`."""

import platform
from importlib.metadata import PackageNotFoundError, packages_distributions, version

_PACKAGES = "liger-dist torch triton deepspeed transformers accelerate peft trl bitsandbytes liger-kernel"


def env() -> None:
    """Print the versions and the cards, for a bug report."""
    import torch

    lines = {"Platform": platform.platform(), "Python": platform.python_version()}
    lines |= {name: _version(name) for name in _PACKAGES.split()}
    lines["ROCm" if torch.version.hip else "CUDA"] = torch.version.hip or torch.version.cuda or "none in this torch"
    cards = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count() * torch.cuda.is_available())]
    for index, card in enumerate(cards):
        lines[f"GPU {index}"] = (
            f"{card.name}, {card.total_memory / 2**30:.0f} GiB, capability {card.major}.{card.minor}"
        )
    for name, value in (lines if cards else lines | {"GPU": "none"}).items():
        print(f"{name}: {value}")


def _version(name: str) -> str:
    try:
        return version(name)
    except PackageNotFoundError:
        # ROCm's Triton has another distribution name.
        others = packages_distributions().get(name, ()) if name == "triton" else ()
        return ", ".join(f"{version(it)} ({it})" for it in others) or "not installed"
