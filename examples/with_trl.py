"""TRL's SFTTrainer. It takes all of SFTConfig's flags.

liger-dist run --nproc-per-node 2 examples/with_trl.py --deepspeed configs/zero3_auto.json
"""

import text
from datasets import Dataset
from transformers import HfArgumentParser
from trl import SFTConfig, SFTTrainer

options, rest = text.parser(__doc__).parse_known_args()
(arguments,) = HfArgumentParser(SFTConfig).parse_args_into_dataclasses(rest)

trainer = SFTTrainer(options.model, arguments, train_dataset=Dataset.from_dict({"text": text.paragraphs()[:200]}))
trainer.train()
trainer.save_model()
