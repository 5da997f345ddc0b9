"""Other trainers' own code gives stock's gradients with us. Each needs one of the sets in `tests/sets/`."""

from importlib.util import find_spec

import pytest

from liger_dist import install
from tests.commands.train.support import build_tokenizer, sample_rows, save_model, write_rows
from tests.frameworks import jobs
from tests.frameworks.support import assert_same_gradients, install_as_ray_does, run, stand_in

# The package, its job, the ranks, and for each way to turn us on: whether each step builds no logits.
CASES = [
    ("verl", jobs.verl, 2, {install_as_ray_does: (1, 1, 1, 0), stand_in: (0, 0, 0, 1)}),
    ("openrlhf", jobs.openrlhf, 2, {install_as_ray_does: (1, 1), stand_in: (1, 1)}),
    ("llamafactory", jobs.llama_factory, 1, {install: (1, 1, 1), stand_in: (1, 1, 0)}),
    ("lightning", jobs.lightning, 2, {install: (1, 1, 1, 1)}),
    ("axolotl", jobs.axolotl, 1, {install: (1, 1), stand_in: (1, 1)}),
    ("swift", jobs.ms_swift, 1, {install: (1, 1, 1, 1), stand_in: (1, 1, 1, 1)}),
]


@pytest.mark.parametrize(("package", "job", "ranks", "ways"), CASES, ids=[it[0] for it in CASES])
def test_gradients_are_stocks_and_the_fast_paths_run(package, job, ranks, ways, tmp_path):
    if not find_spec(package):
        pytest.skip(f"needs {package}")
    save_model(tmp_path / "model", build_tokenizer())
    write_rows(tmp_path / "rows.jsonl", sample_rows(("prompt", "chosen", "rejected"), 24))
    right = run(job, tmp_path, None, ranks)
    for turn_on, without_logits in ways.items():
        found = run(job, tmp_path, turn_on, ranks)
        assert_same_gradients(found, right)
        for step, expected in zip(found, without_logits * ranks, strict=True):
            notes = " ".join(step.notes)
            assert step.fused >= {"norm", "mlp", "rope"} and "own code" not in notes, notes
            assert (step.head_runs > 0 and "builds its logits" not in notes) == expected, notes


@pytest.mark.skipif(not find_spec("axolotl"), reason="needs axolotl")
@pytest.mark.parametrize("job", [jobs.axolotl_distilling, jobs.axolotl_compiled])
def test_axolotls_options_that_import_ligers_internals_run_under_the_stand_in(job, tmp_path):
    save_model(tmp_path / "model", build_tokenizer())
    write_rows(tmp_path / "rows.jsonl", sample_rows(("prompt", "chosen"), 24))
    (step,) = run(job, tmp_path, stand_in)
    assert_same_gradients([step], run(job, tmp_path))
    assert step.fused >= {"norm", "mlp", "rope"}
    assert step.head_runs or job is jobs.axolotl_distilling  # whose loss is Axolotl's own
