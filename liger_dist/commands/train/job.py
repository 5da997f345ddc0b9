"""A job: the flags with every default resolved. The launcher checks it, and hands it to the ranks as JSON."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from liger_dist.commands.train.options import Options
from liger_dist.config import JsonObject

if TYPE_CHECKING:
    from liger_dist.commands.train.rules import Rules

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class TrainingRecipe:
    """The training settings that the flags, a DeepSpeed JSON and the machine decide together."""

    engine: str
    ranks: int
    precision: str
    batch_size: int
    micro_batch_size: int
    lr: float
    weight_decay: float
    max_grad_norm: float
    fusion: JsonObject  # the "liger_dist" entry
    groups: int  # data-parallel groups. The ranks in one group split each of its sequences.
    micro_batch_given: bool  # else a forward may take more samples, if they are short

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.precision]

    @property
    def compact(self) -> bool:
        """Whether the optimizer is `CompactAdamW`."""
        return bool(self.fusion.get("compact_optimizer"))

    @property
    def frozen_fusion(self) -> JsonObject:
        """The entry for a teacher or a reference model, which has no backward to save memory for."""
        return self.fusion | {"activations": "keep", "memory_budget": None}

    @property
    def forwards(self) -> int:
        """How many times each rank runs the model in a step."""
        return math.ceil(self.batch_size / (self.micro_batch_size * self.groups))


@dataclass(frozen=True)
class Origin:
    """What a run keeps from its first launch."""

    format: int  # the format in which the run began
    date: str  # the date that chat templates are given
    id: str  # the run's id in the trackers

    @property
    def rules(self) -> "Rules":
        from liger_dist.commands.train.rules import Rules  # it needs transformers, which a rank imports late

        return Rules.of(self)


@dataclass(frozen=True)
class Stored:
    """A model that a flag names, and what its files show that its config does not."""

    base: str  # the name or the folder with the config and the weights
    adapter: str | None = None  # a saved adapter that goes on top of those weights
    embeddings: int | None = None  # the number of embedding rows, if the adapter brings its own
    untied: bool = False  # whether weights that the config ties are stored apart
    absent: list[str] = field(default_factory=list)  # the entries of the state dict that the files lack


@dataclass(frozen=True)
class Data:
    """Where this node has the tokens, and what becomes of them."""

    tokens: str  # a folder with a store for "data" and one for "eval-data"
    held_out: int  # rows of the first that only evaluation sees
    as_documents: bool  # whether rows may share a sequence, as its documents
    joined: bool  # whether all of a forward's may. Otherwise only those of one pack do.
    stops: list[int]  # the tokens that answers are trained to end with
    eval_digest: str | None


@dataclass(frozen=True)
class Job:
    options: Options
    recipe: TrainingRecipe
    steps: int
    deepspeed: JsonObject | None
    chat_template: str | None  # one that replaces the tokenizer's
    identity: dict[str, object]  # what must stay the same when the run resumes, by the flag that sets it
    scratch: str  # this node's folder for packs, and for the ranks' notes on how they ended
    origin: Origin
    data: Data
    model: Stored
    teacher: Stored | None
    skipped_steps: int = 0  # steps that DeepSpeed's scheduler takes before the run's first
    start: int = 0  # the step of the checkpoint to go on from
    finished: int | None = None  # the step of the folder's final model
    unmerged: bool = False  # whether all steps are made, and their adapter is saved but not yet merged

    def stored(self, teacher: bool) -> Stored:
        return self.teacher if teacher and self.teacher else self.model

    def learning_rate(self, step: int) -> float:
        """The rate of a step, counted from 1. No step has rate 0."""
        warmup = self.options.warmup_steps or 0
        if step <= warmup:
            return self.recipe.lr * step / warmup
        done = (step - warmup - 1) / (self.steps - warmup)
        factors = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1.0}
        return self.recipe.lr * factors[self.options.schedule or "cosine"]

    def write(self) -> Path:
        path = Path(self.scratch, "job.json")
        path.write_text(json.dumps(asdict(self)))
        return path

    @classmethod
    def read(cls, path: Path) -> "Job":
        values = json.loads(path.read_text())
        parts = {"options": Options, "recipe": TrainingRecipe, "origin": Origin, "data": Data}
        parts |= {"model": Stored, "teacher": Stored}
        return cls(**values | {name: values[name] and kind(**values[name]) for name, kind in parts.items()})
