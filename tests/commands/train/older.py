"""Run folders that older commits wrote, on two CPU ranks, each named after its format.

All stopped after step 2, but "1-then-2": that is "1-tables" as d87a00b left it after step 4. `continued/` has the
metrics of copies that the same commits took on to step 5, and mostly their final weights too.
"""

import json
import shutil
from pathlib import Path

USUAL = {"batch_size": 5, "micro_batch_size": 2, "lr": 0.01, "schedule": "constant", "save_every": 2, "resume": True}
LORA = {"lora": True, "lora_rank": 2}
# A title that looks like a table, a header again in capitals, spaces after commas, a quote that joins two lines between
# tabs, Parquet, and the held-out file inside the folder.
TABLES = {"model": "dense", "data": "tables", "eval_data": "tables/held-out.jsonl", "config": "adamw.json"}
RUNS = {
    # By d794f38, the first commit in which the trainer of 4ea4185 runs.
    "1-tables": TABLES,
    "1-vision": {"model": "vision", "engine": "zero2", "weight_decay": 0.5},
    # By 97021d2. The models have dropout, the chats have a "system" column and weights, and one pair is alike.
    "1-zero3": {"model": "model", "data": "rows.jsonl"},
    "1-fsdp2-lora": {"model": "model", "data": "rows.jsonl", "engine": "fsdp2"} | LORA,
    "1-pairs": {"model": "dense", "data": "pairs.jsonl", "engine": "zero2", "loss": "simpo"},
    # By 5708d0c. The experts' router has a balancing loss.
    "2-experts": {"model": "experts", "engine": "fsdp2"} | LORA,
    "2-vision": {"model": "vision", "engine": "zero2"} | LORA,
    # By d87a00b. The model has a head of its own, under a config that ties it.
    "2-head": {"model": "headed", "engine": "zero3"},
    "1-then-2": TABLES,
}


def unpack(folder):
    """Returns the flags that take each run on to step 5. Format 1 knows a model by its path, which is corrected."""
    shutil.unpack_archive(Path(__file__).with_name("older_runs.tar.xz"), folder)
    for path in (*folder.glob("*/run.json"), *folder.glob("*/checkpoints/*/checkpoint.json")):
        if (record := json.loads(path.read_text()))["format"] == 1:
            record["identity"]["--model"] = str((folder / Path(record["identity"]["--model"]).name).resolve())
            path.write_text(json.dumps(record))
    found = {}
    for name, own in RUNS.items():
        flags = USUAL | {"data": "prompts.jsonl", "output": name, "steps": 5} | own
        paths = flags.keys() & {"model", "data", "eval_data", "config", "output"}
        found[name] = flags | {key: str(folder / flags[key]) for key in paths}
    return found
