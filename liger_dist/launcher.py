"""`liger-dist run`: torchrun, with our hooks installed in each rank before its script starts."""

import argparse
import json
import signal
import sys
from dataclasses import asdict
from typing import NoReturn

from torch.distributed import run as elastic
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from liger_dist.config import Config
from liger_dist.config_file import ENTRY, entry_of, read_object


def run(arguments: list[str]) -> NoReturn:
    parser = elastic.get_args_parser()
    parser.prog, parser.description = "liger-dist run", "torchrun, with every rank's model fused."
    ours = parser.add_argument_group("liger-dist")
    ours.add_argument(
        "--fuse",
        action="store_true",
        help='Also fuse models that are given to FSDP, or to DeepSpeed without a "liger_dist" entry.',
    )
    ours.add_argument(
        "--fuse-options",
        metavar="JSON",
        help="Implies --fuse, with these options: an object, or a file that holds one or a DeepSpeed config.",
    )
    options = parser.parse_args(arguments)
    if options.no_python:
        raise ValueError("--no-python starts no Python in which to fuse; call liger_dist.deepspeed.install() yourself")
    default = _default(options)
    kind = "module" if options.module and not options.run_path else "path"
    ours_first = [json.dumps(None if default is None else asdict(default)), kind, options.training_script]
    options.training_script_args = [*ours_first, *options.training_script_args]
    options.training_script, options.module, options.run_path = "liger_dist._rank", True, False
    _launch(options)


def torchrun(arguments: list[str]) -> NoReturn:
    """Plain torchrun in this process, ending with the status of the first rank that failed."""
    _launch(elastic.parse_args(arguments))


def _default(options: argparse.Namespace) -> Config | None:
    if options.fuse_options is None:
        return Config() if options.fuse else None
    given = read_object(options.fuse_options)
    return entry_of(given) if ENTRY in given else Config.parse(given)


def _launch(options: argparse.Namespace) -> NoReturn:
    """Ends as a shell would report it: with the script's status, or 128 plus the signal."""
    try:
        elastic.run(options)
    except SignalException as stop:  # torchrun has passed the signal on, and waited for the ranks
        sys.exit(128 + stop.sigval)
    except ChildFailedError as error:
        # Once one rank has failed torchrun terminates the others, whose status says nothing.
        failures = sorted(error.failures.items(), key=lambda item: item[1].exitcode == -signal.SIGTERM)
        rank, status = failures[0][0], failures[0][1].exitcode
        cause = f"status {status}" if status > 0 else signal.strsignal(-status)
        print(f"liger-dist: rank {rank} ended with: {cause}", file=sys.stderr)
        sys.exit(status if status > 0 else 128 - status)
    sys.exit(0)
