"""Large mixtures: whole models with their experts in 4 bits, the cost of that in time, and one rank's share of experts.

Models have random weights, which are drawn on the card as `load_in_4bit` reads them. They run with checkpointing, and
with the adapters of `liger-dist train` at rank 4.

python -m benchmarks.large_experts
"""

import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from peft import LoraConfig
from torch import Tensor
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import liger_dist
from benchmarks import experts
from benchmarks.models import config_of, optimizer_of, with_random_b
from benchmarks.timing import elapsed, free, gib_in_all, interleaved, show
from liger_dist.commands import adapters
from liger_dist.commands.cli import app

RANK, LENGTH = 4, 2048
# Its layers, whether its experts are stored in MXFP4, and the most GiB in all.
MODELS = {"Qwen3 30B-A3B": (48, False, 22), "gpt-oss 20B": (24, True, 16)}


@dataclass
class _Drawn:
    """Stands for a tensor in a safetensors file."""

    shape: tuple[int, ...]
    bytes_in: tuple[int, int] | None = None

    def get_dtype(self) -> str:
        return "U8" if self.bytes_in else "BF16"

    def get_shape(self) -> tuple[int, ...]:
        return self.shape

    def __getitem__(self, _: object) -> Tensor:
        if self.bytes_in:
            return torch.randint(*self.bytes_in, self.shape, dtype=torch.uint8, device="cuda")
        return torch.empty(self.shape, dtype=torch.bfloat16, device="cuda").normal_(len(self.shape) == 1, 0.02)


def _config(name: str, layers: int, in_mxfp4: bool) -> Any:
    config = config_of(f"{name}, 4 layers")
    config.num_hidden_layers = layers
    if kinds := getattr(config, "layer_types", None):
        config.layer_types = (kinds * layers)[:layers]
    if in_mxfp4:
        config.quantization_config = {"quant_method": "mxfp4"}
    return config


def _model(name: str, layers: int, packed: bool) -> Any:
    with torch.device("meta"):
        outline = AutoModelForCausalLM.from_config(_config(name, layers, False))
    in_mxfp4, files = packed and MODELS[name][1], {}
    for key, weight in outline.state_dict().items():
        if in_mxfp4 and weight.ndim == 3:
            blocks = len(weight), weight.shape[2], weight.shape[1] // 32
            files |= {f"{key}_blocks": _Drawn((*blocks, 16), (0, 256)), f"{key}_scales": _Drawn(blocks, (119, 121))}
        else:
            files[key] = _Drawn(tuple(weight.shape))
    load = partial(liger_dist.load_in_4bit, model_class=type(outline)) if packed else type(outline).from_pretrained
    config = _config(name, layers, in_mxfp4)
    return load(None, config=config, state_dict=files, dtype=torch.bfloat16, device_map="cuda")


def _step(model: Any, rows: int) -> Callable[[], None]:
    config = LoraConfig(r=RANK, **adapters.targets_for(model, (), 0))
    model = with_random_b(adapters.attach(model, config, in_fp32=True))
    liger_dist.apply(model)
    model.gradient_checkpointing_enable()
    optimizer = optimizer_of(model)
    ids = torch.randint(model.config.vocab_size, (rows, LENGTH), device="cuda")

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _planned(name: str) -> float:
    """The peak that `liger-dist plan` gives at `layer`."""
    layers, in_mxfp4, _ = MODELS[name]
    with tempfile.TemporaryDirectory() as folder:
        _config(name, layers, in_mxfp4).save_pretrained(folder)
        flags = f"plan --model {folder} --seq-len {LENGTH} --lora-rank {RANK} --{'lora' if in_mxfp4 else 'qlora'}"
        table = CliRunner().invoke(app, flags.split(), catch_exceptions=False).stdout
    return float(re.findall(r"\npeak +(?:\S+ +){3}(\S+)", table)[0])


def _peak(run: Callable[[], Any]) -> tuple[Any, float]:
    free()
    torch.cuda.reset_peak_memory_stats()
    return run(), gib_in_all()


def whole(name: str) -> dict[str, Any]:
    layers, _, most = MODELS[name]
    model, loading = _peak(partial(_model, name, layers, True))
    (step := _step(model, 1))()
    times, peak = _peak(lambda: [elapsed(step) for _ in range(9)])
    row = {"model": name, "ms": min(times), "GiB to load": loading, "GiB in all": f"{peak:.2f}", "at most": most}
    planned = _planned(name)
    met = max(loading, peak) <= most and abs(planned / peak - 1) <= 0.05
    return row | {"planned": f"{planned:.2f}", "met": "yes" if met else "NO"}


def four_layers(name: str) -> dict[str, Any]:
    steps = {title: _step(_model(name, 4, title == "4 bits"), 4) for title in ("bf16", "4 bits")}
    times = interleaved(dict(steps), repeats=5)
    ratio = times["4 bits"] / times["bf16"]
    return {"model": name, **times, "ratio": ratio, "at most": 1.2, "met": "yes" if ratio <= 1.2 else "NO"}


def run(quick: bool) -> list[dict[str, Any]]:
    transformers.logging.disable_progress_bar()
    rows = []
    for title, measure in {
        "Whole models, 1 × 2048": whole,
        "Four layers, 4 × 2048: ms": four_layers,
        "The experts of one rank in eight, where each has 8192 tokens: ms": partial(
            experts.measure, tokens=8192, ranks=8
        ),
    }.items():
        show(title, found := [measure(name) for name in MODELS])
        rows += found
    return rows


if __name__ == "__main__":
    run(quick=False)
