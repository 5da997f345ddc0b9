"""On each rank: train with the compact optimizer under every engine, save, resume, and write down what happened."""

import copy
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor, Partial, init_device_mesh

import liger_dist
from liger_dist.fuse.apply import report_of
from liger_dist.optim import CompactAdamW
from tests.engines.support import Engine, start
from tests.integrations import shim
from tests.support import batch, tiny

SETTINGS = {"lr": 2e-3, "betas": (0.8, 0.95), "eps": 1e-7, "weight_decay": 0.5}
RATES, CLIP, ACCUMULATION = (1, 0.5, 1, 0.25), 0.5, 2
EAGER = {"graphs": False}  # which begin after some calls, and round otherwise
TORCH = ("ddp", "fsdp1", "fsdp1 with its own weights", "fsdp2")
ZERO = ("zero1 config", "zero2 instance", "zero2 callable", "zero3 config", "zero3 instance")
DECLINED = {
    "the optimizer is SGD": {"optimizer": {"type": "SGD", "params": {"lr": 0.1}}},
    "the weights are not in bf16": {"bf16": {"enabled": False}},
    "adds its weight decay": {
        "optimizer": {"type": "Adam", "params": SETTINGS | {"adam_w_mode": False, "torch_adam": True}}
    },
}


def new_model():
    """No size divides by two ranks and a group."""
    torch.manual_seed(0)
    return tiny(vocab_size=101, intermediate_size=37).bfloat16()


def rows(step, forward, rank, device):
    return batch(seed=100 * step + 10 * forward + rank, device=device)


class Zero(Engine):
    def __init__(self, name, device, **changes):
        self.name, way = name.split()
        self._plain, given = new_model(), {}
        zero = {"stage": int(self.name[-1]), "sub_group_size": 5000, "reduce_bucket_size": 100000}
        zero["reduce_scatter"] = device.type == "cpu" or dist.get_backend() == "nccl"
        config = {
            "train_micro_batch_size_per_gpu": 2,
            "gradient_accumulation_steps": ACCUMULATION,
            "gradient_clipping": CLIP,
            "bf16": {"enabled": True},
            "zero_optimization": zero,
            "liger_dist": {"compact_optimizer": True, **EAGER},
        }
        if way == "config":
            config["optimizer"] = {"type": "AdamW", "params": SETTINGS | {"torch_adam": True}}
        elif way == "callable":
            given["optimizer"] = lambda weights: torch.optim.AdamW(weights, **SETTINGS)
        else:
            given["optimizer"] = torch.optim.AdamW(self._plain.parameters(), **SETTINGS)
        schedule = lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: RATES[step % 4])  # noqa: E731
        given["lr_scheduler"] = schedule(given["optimizer"]) if way == "instance" else schedule
        self.model = liger_dist.deepspeed.initialize(model=self._plain, config=config | changes, **given)[0]
        self.optimizer = self.model.basic_optimizer

    def step(self, step, device):
        for forward in range(ACCUMULATION):
            self.model.backward(self.model(**rows(step, forward, dist.get_rank(), device)).loss)
            self.model.step()

    def save(self, path):
        self.model.save_checkpoint(path)

    def load(self, path):
        self.model.load_checkpoint(path)


class Torch(Engine):
    def __init__(self, name, device):
        model = new_model().to(device)
        if name == "ddp":
            liger_dist.apply(model, EAGER)
            self.name, self._plain = name, model
            self.model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        else:
            super().__init__(name, model, device, EAGER)
        self.optimizer = CompactAdamW(self.model.parameters(), **SETTINGS)

    def step(self, step, device):
        for forward in range(ACCUMULATION):
            (self.model(**rows(step, forward, dist.get_rank(), device)).loss / ACCUMULATION).backward()
        if self.name.startswith("fsdp1"):
            self.model.clip_grad_norm_(CLIP)
        else:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), CLIP)
        self.optimizer.param_groups[0]["lr"] = SETTINGS["lr"] * RATES[step]
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _state(self):
        return dict(zip(("model", "optimizer"), get_state_dict(self.model, self.optimizer), strict=True))

    def save(self, path):
        dcp.save(self._state(), checkpoint_id=path)

    def load(self, path):
        dcp.load(state := self._state(), checkpoint_id=path)
        set_state_dict(self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


def run(name, folder, device):
    first, second = ((Zero if name in ZERO else Torch)(name, device) for _ in range(2))
    for step in range(4):
        if step == 2:
            first.save(folder / name)
            second.load(folder / name)
        for engine in (first, second)[: 1 + (step >= 2)]:
            engine.step(step, device)
    states = first.optimizer.state
    size = sum(it.nbytes for state in states.values() for it in state.values() if torch.is_tensor(it))
    return {
        "weights": copy.deepcopy(first.weights()),
        "resumed": second.weights(),
        "types": {it.dtype for it in states},
        "bytes": size / sum(state["correction"].numel() for state in states.values() if state),
    }


def with_partial_gradients(device):
    """The ranks' terms have opposite signs, and their sum is positive."""
    mesh, term = init_device_mesh(device.type, (dist.get_world_size(),)), -1.0 if dist.get_rank() else 3.0
    weights = [DTensor.from_local(torch.zeros(40).to(device, it), mesh) for it in (torch.bfloat16, torch.float32)]
    for weight in weights:
        weight.grad = DTensor.from_local(weight.to_local() + term, mesh, [Partial()])
    CompactAdamW(weights, lr=1.0).step()
    return torch.cat([it.to_local().float().cpu() for it in weights])


def in_trainer(version, folder, **settings):
    """With FSDP and `bf16=True`: the optimizer's class, the types of its weights, and the losses."""
    from accelerate.state import AcceleratorState
    from transformers import Trainer, TrainingArguments

    AcceleratorState._reset_state(True)
    sharding = {"fsdp": True, "fsdp_config": {"version": version, "sync_module_states": False}, "bf16": True}
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "logging_steps": 1, "learning_rate": 3e-3}
    arguments = TrainingArguments(folder, max_steps=3, per_device_train_batch_size=2, **sharding, **quiet, **settings)
    liger_dist.apply(model := new_model(), compact_optimizer=True, **EAGER)
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": it, "labels": it} for it in batch(2)["input_ids"]])
    trainer.train()
    optimizer, losses = trainer.optimizer.optimizer, [it["loss"] for it in trainer.state.log_history[:3]]
    return type(optimizer).__name__, {it.dtype for it in optimizer.param_groups[0]["params"]}, losses


if __name__ == "__main__":
    warnings.filterwarnings("error", message=".*optimizer.step.*")
    folder, device = Path(sys.argv[1]), start()
    found = {name: run(name, folder, device) for name in (*TORCH, *ZERO)}
    found["partial"] = with_partial_gradients(device)
    for reason, changes in DECLINED.items():
        engine = Zero("zero2 config", device, zero_allow_untested_optimizer=True, **changes)
        engine.step(0, device)
        found[reason] = type(engine.optimizer).__name__, report_of(engine.model).notes
    shim.install()
    for version in (1, 2):
        found[f"Trainer {version}"] = in_trainer(version, folder), in_trainer(version, folder, optim="rmsprop")
    torch.save(found, folder / f"{dist.get_rank()}.pt")
    dist.destroy_process_group()
