"""PEFT's LoRA under Trainer. It takes all of Trainer's flags.

liger-dist run --nproc-per-node 2 examples/with_lora.py --deepspeed configs/zero3_auto.json --bf16
"""

import text
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, HfArgumentParser, Trainer, TrainingArguments, set_seed

options, rest = text.parser(__doc__).parse_known_args()
(arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses(rest)

set_seed(arguments.seed)
adapters = LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
model = get_peft_model(AutoModelForCausalLM.from_pretrained(options.model), adapters)
trainer = Trainer(model, arguments, train_dataset=text.rows(options.model))
trainer.train()
trainer.save_model()
