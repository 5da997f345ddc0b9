"""The command line."""

import io
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from liger_dist.commands.check.command import check
from liger_dist.commands.env import env
from liger_dist.commands.plan import plan
from liger_dist.commands.train.command import train

app = typer.Typer(
    help="Fused kernels and an activation-memory dial for DeepSpeed and FSDP jobs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"liger-dist {version('liger-dist')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True}, add_help_option=False)
def run() -> None:
    """torchrun, with every rank's model fused: liger-dist run --nproc-per-node 2 script.py args"""
    from liger_dist.commands import run as launcher

    # Straight from argv: the parser here would swallow a `--` that is meant for the script.
    launcher.run(sys.argv[2:])


app.command()(train)
app.command()(check)
app.command()(plan)
app.command()(env)


def main() -> None:
    # Users' text and file names may hold what the locale lacks. Under `run` the stream may be their script's.
    if sys.argv[1:2] != ["run"] and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # DeepSpeed's launcher adds this flag. It also sets LOCAL_RANK, which is what we read.
    others = [word for word in sys.argv if not word.startswith("--local_rank=")]
    ours = sys.argv.index("run") if others[1:2] == ["run"] else len(sys.argv)  # the rest is the script's
    sys.argv[:ours] = [word for word in sys.argv[:ours] if word in others]
    try:
        app(prog_name="liger-dist")
    except (ValueError, OSError) as error:
        print(f"liger-dist: {error}", file=sys.stderr)
        sys.exit(2)
