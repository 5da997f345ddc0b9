"""Run under torchrun: many jobs in one start of the ranks. Each leaves its output folder, with `error` if it failed."""

import gc
import json
import sys
from pathlib import Path

import torch.distributed as dist

from liger_dist.commands.train.folder import Folder
from liger_dist.commands.train.job import Job
from liger_dist.commands.train.loop import run
from liger_dist.commands.train.options import Options
from liger_dist.commands.train.outcome import TrainingError
from liger_dist.commands.train.peers import Peers
from liger_dist.commands.train.prepare import prepare

peers = Peers()
for flags in json.loads(Path(sys.argv[1]).read_text()):
    print("job", flags, flush=True)
    gc.freeze()  # DeepSpeed collects garbage often, and would walk all imports and earlier engines each time
    peers.signal = flags.pop("signal", 0) * (peers.rank == peers.ranks - 1)  # as if the last rank alone had got it
    options = Options(**flags, nproc_per_node=peers.ranks)
    folder = Folder(options.output)
    if peers.rank == 0:
        job = prepare(options, folder.path / ".node-0")[0]
        folder.begin(job)
        job.write()
    peers.barrier()
    try:
        run(Job.read(folder.path / ".node-0" / "job.json"), peers)
    except TrainingError as error:
        (folder.path / "error").write_text(str(error))
    peers.barrier()
dist.destroy_process_group()
