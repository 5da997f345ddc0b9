"""Run under torchrun: many jobs in one start of the ranks.

Each leaves its output folder, with what rank 0 `said`, and with `error` if it failed.
"""

import gc
import io
import json
import sys
import traceback
from contextlib import redirect_stderr
from dataclasses import replace
from pathlib import Path

from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from liger_dist.commands.train import models
from liger_dist.commands.train.folder import Folder
from liger_dist.commands.train.job import Job
from liger_dist.commands.train.loop import run
from liger_dist.commands.train.options import Options
from liger_dist.commands.train.outcome import TrainingError
from liger_dist.commands.train.peers import Peers
from liger_dist.commands.train.prepare import prepare
from liger_dist.commands.train.resume import resumed
from tests.commands.train import faults
from tests.leaving import leave


def without_ulysses():
    """It takes the place of SDPA for the rest of the process, and can be set up only once."""
    from deepspeed.runtime.sequence_parallel import parallel_state_sp
    from deepspeed.utils import groups

    del ALL_ATTENTION_FUNCTIONS["sdpa"]
    groups.mpu = parallel_state_sp._SEQUENCE_PARALLEL_GROUP = parallel_state_sp._SEQUENCE_DATA_PARALLEL_GROUP = None


def load_and_tell(job, *arguments, load=models.load):
    Path(job.scratch, f"loaded-{peers.rank}").touch()
    return load(job, *arguments)


peers, models.load = Peers(), load_and_tell
for flags in json.loads(Path(sys.argv[1]).read_text()):
    print("job", flags, flush=True)
    gc.freeze()  # DeepSpeed collects garbage often, and would walk all imports and earlier engines each time
    peers.signal = flags.pop("signal", 0) * (peers.rank == peers.ranks - 1)  # as if the last rank alone had got it
    damaged, began_in = flags.pop("damage", None), flags.pop("format", None)
    with_faults, said = faults.take(flags), io.StringIO()
    options = Options(**flags, nproc_per_node=peers.ranks)
    folder = Folder(options.output)
    scratch = folder.path / ".node-0"
    try:
        with redirect_stderr(said):
            if peers.rank == 0:
                if damaged:
                    (folder.path / damaged).write_bytes(b"")
                scratch.mkdir(parents=True, exist_ok=True)
                job = resumed(prepare(options, scratch)[0], folder)
                replace(job, origin=replace(job.origin, format=began_in or job.origin.format)).write()
            peers.barrier()
            with with_faults():
                run(Job.read(scratch / "job.json"), peers)
    except TrainingError as error:
        (folder.path / "error").write_text(str(error))
    except Exception:
        if peers.ranks > 1:  # the others wait in a collective
            raise
        (folder.path / "error").write_text(traceback.format_exc())
    if peers.rank == 0:
        (folder.path / "said").write_text(said.getvalue())
    if options.sequence_parallel > 1:
        without_ulysses()
    peers.barrier()
leave()
