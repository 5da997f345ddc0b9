"""`--report-to`: Weights & Biases and MLflow. Each library takes its settings from its own environment variables."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path

from liger_dist.commands.train.job import Job
from liger_dist.commands.train.outcome import TrainingError
from liger_dist.config import JsonObject
from liger_dist.report import say

Track = Callable[[int, dict[str, float]], object]


@contextmanager
def tracking(job: Job, folder: Path) -> Iterator[Track]:
    """A resumed run goes on in the tracker's run. One that cannot start stops the job, and one that fails later not."""
    settings = asdict(job.options) | asdict(job.recipe) | {"steps": job.steps}
    with ExitStack() as stack:
        tracks = {}
        for name in job.options.trackers:
            try:
                tracks[name] = stack.enter_context(_TRACKERS[name](job.origin.id, folder, settings))
            except Exception as error:  # each library's own kinds, and its HTTP client's
                raise TrainingError(f"--report-to {name} cannot start: {error}") from error
        failed = set()

        def track(step: int, values: dict[str, float]) -> None:
            for name, each in tracks.items():
                try:
                    each(step, values)
                except Exception as error:
                    if name not in failed:
                        say(f"note: {name} has missed step {step}, and may miss more: {error}")
                    failed.add(name)

        yield track


@contextmanager
def _wandb(run_id: str, folder: Path, settings: JsonObject) -> Iterator[Track]:
    import wandb

    with wandb.init(id=run_id, resume="allow", dir=folder, config=settings, allow_val_change=True) as run:
        # Its own counter cannot go back, as a run does that resumes from before its last step.
        run.define_metric("*", step_metric="step")
        yield lambda step, values: run.log({"step": step} | values)


@contextmanager
def _mlflow(run_id: str, folder: Path, settings: JsonObject) -> Iterator[Track]:
    import mlflow

    found = mlflow.search_runs(filter_string=f"tags.liger_dist_run = '{run_id}'", output_format="list")
    begun = {"run_id": found[0].info.run_id} if found else {"run_name": folder.name, "tags": {"liger_dist_run": run_id}}
    with mlflow.start_run(**begun):
        if not found:  # MLflow lets no parameter change
            mlflow.log_params(settings)
        yield lambda step, values: mlflow.log_metrics(values, step, synchronous=False)
        mlflow.flush_async_logging()


_TRACKERS = {"wandb": _wandb, "mlflow": _mlflow}
