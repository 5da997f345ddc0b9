"""transformers' Trainer. It takes all of Trainer's flags.

liger-dist run --nproc-per-node 2 examples/with_trainer.py --deepspeed configs/zero3_auto.json --bf16
liger-dist run --nproc-per-node 2 --fuse examples/with_trainer.py --fsdp --bf16
"""

import text
from transformers import AutoModelForCausalLM, HfArgumentParser, Trainer, TrainingArguments

options, rest = text.parser(__doc__).parse_known_args()
(arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses(rest)

# After the arguments: under ZeRO-3 they make the model load sharded.
model = AutoModelForCausalLM.from_pretrained(options.model)
rows = text.rows(options.model)
trainer = Trainer(model, arguments, train_dataset=rows[8:], eval_dataset=rows[:8])
trainer.train()
trainer.evaluate()
trainer.save_model()
