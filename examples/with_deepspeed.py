"""A plain DeepSpeed loop. The "liger_dist" entry of the config is all that fuses it.

liger-dist run --nproc-per-node 2 examples/with_deepspeed.py --config configs/zero3.json
"""

import deepspeed
import text
from transformers import AutoModelForCausalLM

parser = text.parser(__doc__, steps=True)
parser.add_argument("--config", required=True)
options = parser.parse_args()

model = AutoModelForCausalLM.from_pretrained(options.model).train()
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=options.config)

rows = text.rows(options.model)[engine.global_rank :: engine.world_size]
for step, row in enumerate(rows[: options.steps]):
    loss = engine(**{name: ids[None].to(engine.device) for name, ids in row.items()}).loss
    engine.backward(loss)
    engine.step()
    if engine.global_rank == 0:
        print(f"step {step} loss {loss.item():.6f}")
