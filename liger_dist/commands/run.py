"""`liger-dist run`: torchrun, with our hooks installed in each rank before its script starts."""

import argparse
import json
import os
import signal
import sys
import traceback
from typing import NoReturn

from torch.distributed import run as elastic
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from liger_dist.config import Config, entry_for
from liger_dist.engines.deepspeed_json import ENTRY, entry_of, read_object


def run(arguments: list[str]) -> NoReturn:
    parser = elastic.get_args_parser()
    parser.prog, parser.description = "liger-dist run", "torchrun, with every rank's model fused."
    ours = parser.add_argument_group("liger-dist")
    ours.add_argument(
        "--fuse",
        action="store_true",
        help='Also fuse models that are given to FSDP or DDP, or to DeepSpeed without a "liger_dist" entry.',
    )
    ours.add_argument(
        "--fuse-options",
        metavar="JSON",
        help="Implies --fuse, with these options: an object, or a file that holds one or a DeepSpeed config.",
    )
    ours.add_argument(
        "--in-place",
        action="store_true",
        help="Start no ranks: another launcher, such as `accelerate launch -m liger_dist run`, has started this one.",
    )
    options = parser.parse_args(arguments)
    if options.no_python:
        raise ValueError("--no-python starts no Python in which to fuse; call liger_dist.deepspeed.install() yourself")
    default = _default(options)
    _check_configs(options.training_script_args)
    kind = "module" if options.module and not options.run_path else "path"
    if kind == "path" and not os.path.exists(script := options.training_script):
        raise FileNotFoundError(f"the script {script} does not exist; check the path, which starts at {os.getcwd()}")
    ours_first = [json.dumps(None if default is None else entry_for(default)), kind, options.training_script]
    options.training_script_args = [*ours_first, *options.training_script_args]
    if options.in_place:
        _run_here(parser, options)
    options.training_script, options.module, options.run_path = "liger_dist.commands.rank", True, False
    _launch(options)


def _run_here(parser: argparse.ArgumentParser, options: argparse.Namespace) -> NoReturn:
    from liger_dist.commands import rank

    defaults = vars(parser.parse_args(["script"]))
    used = ("fuse", "fuse_options", "in_place", "module", "run_path", "training_script", "training_script_args")
    for name, value in vars(options).items():
        if name not in used and value != defaults[name]:
            raise ValueError(f"--in-place starts no ranks, so --{name.replace('_', '-')} would do nothing; drop one")
    try:
        rank.main(*options.training_script_args)
    except (ValueError, OSError):  # the script's own, which the command line would cut down to one line
        traceback.print_exc()
        sys.exit(1)
    sys.exit(0)


def _check_configs(arguments: list[str]) -> None:
    """A bad entry in a file that the script is given is one error now, not one a rank after the model loads."""
    for name in (argument.partition("=")[2] if argument.startswith("-") else argument for argument in arguments):
        if name.lower().endswith((".json", ".hjson")) and os.path.isfile(name) and os.path.getsize(name) < 2**16:
            try:
                config = read_object(name)
            except (ValueError, OSError):
                continue  # it need not be a config at all
            try:
                if ENTRY in config or "zero_optimization" in config:
                    entry_of(config)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None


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
