"""A tiny model and tokenizer made on the spot, sample data, and ways to run the trainer."""

import json
import random
import subprocess
import sys
from datetime import date
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from liger_dist.commands.train.data import encode as encoding
from liger_dist.commands.train.data.rows import Layout
from liger_dist.commands.train.data.sources import Source
from liger_dist.commands.train.data.template import Template
from tests.engines.support import environment as ranks_environment

WORDS = ["the", "cat", "dog", "sat", "ran", "on", "a", "mat", "log", "and", "then", "slept", "café"]
CHAT = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def sentence(generator, low=2, high=12):
    return " ".join(generator.choices(WORDS, k=generator.randint(low, high)))


def build_tokenizer(words=WORDS):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>", "</s>", "<turn>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([" " + " ".join(words)], trainer)
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=CHAT)


def save_model(folder, tokenizer, seed=0, kind="llama", **options):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    defaults = {"vocab_size": len(tokenizer), "tie_word_embeddings": True, "initializer_range": 0.1, **sizes}
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **defaults | options)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def sample_rows(columns, count, seed=0):
    generator = random.Random(seed)
    return [{name: " " * (name != "prompt") + sentence(generator) for name in columns} for _ in range(count)]


def encode(name, tokenizer, folder, seq_len=64, stops=(), **layout):
    template = Template(tokenizer, stops, date(2001, 2, 3))
    how = encoding.Encoding(Layout(**layout), tokenizer, template, seq_len, encoding.Encoder)
    return encoding.encode(Source(name), how, folder)


def environment(gpu=False, **more):
    hidden = {} if gpu else {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
    offline = {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    return ranks_environment(**offline, MLFLOW_DISABLE_TELEMETRY="true") | hidden | more


def flags(**options):
    pairs = ((f"--{name.replace('_', '-')}", value) for name, value in options.items())
    return [flag if value is True else f"{flag}={value}" for flag, value in pairs]


def start(env=None, preexec_fn=None, **options):
    """`liger-dist train`, as a user starts it."""
    command = [sys.executable, "-m", "liger_dist", "train", *flags(**options)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, env=env or environment(), text=True, preexec_fn=preexec_fn, **pipes)


def finish(process, status=0):
    try:
        output = process.communicate(timeout=600)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def metrics(output):
    return [json.loads(line) for line in Path(output, "metrics.jsonl").read_text().splitlines()]


def weights(folder):
    return AutoModelForCausalLM.from_pretrained(folder).state_dict()


def run_jobs(folder, jobs, ranks, gpu=False, **variables):
    """Run a list of option dicts in one start of the ranks, which costs more than they all do."""
    (folder / "jobs.json").write_text(json.dumps(jobs))
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *meeting, f"--nproc-per-node={ranks}"]
    command = [*torchrun, "-m", "tests.commands.train.jobs", str(folder / "jobs.json")]
    done = subprocess.run(command, env=environment(gpu, **variables), capture_output=True, text=True, timeout=850)
    assert done.returncode == 0, done.stdout[-1500:] + done.stderr[-8000:]
