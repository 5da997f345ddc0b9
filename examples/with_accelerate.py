"""A loop on Accelerate, which chooses the engine.

accelerate launch --config_file configs/accelerate_zero3.yaml -m liger_dist run --in-place examples/with_accelerate.py
accelerate launch --config_file configs/accelerate_fsdp2.yaml -m liger_dist run --in-place --fuse \
    examples/with_accelerate.py
"""

import text
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM

options = text.parser(__doc__, steps=True).parse_args()
accelerator = Accelerator()
model = AutoModelForCausalLM.from_pretrained(options.model).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(text.rows(options.model), batch_size=1))

for step, batch in zip(range(options.steps), loader, strict=False):
    loss = model(**batch).loss
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    accelerator.print(f"step {step} loss {loss.item():.6f}")
