"""The package as users get it."""

import re
import shutil
import subprocess
import sys
from functools import partial

import pytest
import torch

from scripts.sweep.compare import reached
from tests import families
from tests.commands.train.support import build_tokenizer, sample_rows, write_rows
from tests.engines.support import ROOT, environment

USE = """
import os, sys, torch, liger_dist
assert not {"triton", "deepspeed", "datasets", "transformers"} & set(sys.modules)
os.environ["TRITON_INTERPRET"] = "1"
x = torch.randn(2, 8)
torch.testing.assert_close(liger_dist.ops.swiglu(x, x), torch.nn.functional.silu(x) * x)
for name in ("liger_dist", "liger_dist_kernels"):
    assert sys.modules[name].__file__.startswith(sys.argv[1]), sys.modules[name].__file__
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_runs_outside_the_checkout_and_imports_little(source, tmp_path):
    pytest.importorskip("hatchling")
    if source == "git" and not ((ROOT / ".git").exists() and shutil.which("git")):
        pytest.skip("not a git checkout")
    site, pip = tmp_path / "site", [sys.executable, "-m", "pip", "-q"]
    options = ["--no-deps", "--no-build-isolation"]
    if source == "wheel":
        subprocess.run([*pip, "wheel", *options, "-w", tmp_path, ROOT], check=True)
    requirement = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    subprocess.run([*pip, "install", *options, "--target", site, requirement], check=True)
    assert not (site / "kernels").exists()

    elsewhere = {"cwd": tmp_path, "env": environment(ours=[site]), "check": True}
    subprocess.run([sys.executable, "-c", USE, site], **elsewhere)
    assert b"train" in subprocess.run([site / "bin/liger-dist", "--help"], capture_output=True, **elsewhere).stdout


def test_the_readmes_example_drops_padding_and_has_stocks_loss(tmp_path, monkeypatch, capsys):
    trl = pytest.importorskip("trl")
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    # Folders stand in for the two names on the Hub.
    model_folder, data_folder = (tmp_path / name for name in re.findall(r'"([\w-]+/[\w.-]+)"', example))
    tokenizer = build_tokenizer()
    model = families.build("qwen3_5")
    model.resize_token_embeddings(len(tokenizer) + 1, mean_resizing=False)  # Qwen's tokenizer class adds a token
    families.randomise(model)
    model.save_pretrained(model_folder)
    tokenizer.save_pretrained(model_folder)
    turns = sample_rows(("user", "assistant"), 16)
    chats = [{"messages": [{"role": role, "content": text} for role, text in row.items()]} for row in turns]
    data_folder.mkdir(parents=True)
    write_rows(data_folder / "train.jsonl", chats)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    settings = {"max_steps": 3, "learning_rate": 1e-2, "bf16": False, "use_cpu": True, "save_strategy": "no"}
    monkeypatch.setattr(trl, "SFTTrainer", partial(trl.SFTTrainer, args=trl.SFTConfig(**settings)))

    def run(script):
        torch.manual_seed(0)
        exec(script, names := {})
        return names["trainer"].state.log_history[-1]["train_loss"]

    stock = run(example.replace("liger_dist.apply(model)", ""))
    with reached() as ran:
        assert run(example) == pytest.approx(stock, rel=1e-5)
    assert {"norm", "mlp", "unpad"} <= ran
    assert "1 x lm_head" in capsys.readouterr().out
