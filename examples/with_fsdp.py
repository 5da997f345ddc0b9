"""A plain FSDP2 loop.

liger-dist run --nproc-per-node 2 --fuse examples/with_fsdp.py
"""

import os

import text
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

options = text.parser(__doc__, steps=True).parse_args()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
if not dist.is_initialized():
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).train()
for unit in (*model.base_model.layers, model):
    fully_shard(unit)
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)

rows = text.rows(options.model)[dist.get_rank() :: dist.get_world_size()]
for step, row in enumerate(rows[: options.steps]):
    loss = model(**{name: ids[None].to(device) for name, ids in row.items()}).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step} loss {loss.item():.6f}")
