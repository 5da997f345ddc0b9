"""One rank of `test_fit.py`: train at `fit` under each engine, with ranks whose batches need different levels."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from liger_dist.planner.choice import CHOICES, least_budget
from tests.compare import error, worst
from tests.engines.support import LEARNING_RATE, Engine, finish, start
from tests.engines.training import Case, build, update
from tests.planner.test_plan import fit_of
from tests.support import batch

OPTIONS = {"activations": "fit", "mlp_tile_tokens": 16, "loss_scratch_mib": 0.005}
STEPS = 2


def inputs(step, rank, device):
    """The ranks take turns at the long batch."""
    return batch(2, 96 if step == rank else 5, 10 * step + rank, device) | {"use_cache": False}


def stock_update(case, device):
    model = build(case).to(device)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    for step in range(STEPS):
        for rank in range(dist.get_world_size()):
            (model(**inputs(step, rank, device)).loss / dist.get_world_size()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return update(case, dict(model.named_parameters()))


def tighten(fit, slack, length=96):
    """Give `fit` a budget that holds the long batch at the dearest levels only, or with negative slack not even so."""
    choose = fit._choose

    def tight(call, allowed, beside):
        long = call._replace(batch=call.batch._replace(length=length or call.batch.length))
        fit._survey.budget = least_budget([fit._survey.estimate(long)], allowed) + beside + slack
        return choose(call, allowed, beside)

    fit._choose = tight


def train(name, case, device):
    model, chosen = build(case), []
    engine = Engine(name, model, device, OPTIONS)
    tighten(fit := fit_of(model), 0)
    for step in range(STEPS):
        engine.backward_and_step(engine.model(**inputs(step, dist.get_rank(), device)).loss)
        chosen.append(max(map(CHOICES.index, fit._runs[-1].levels)))
    ours, stock = update(case, engine.weights()), stock_update(case, device)
    largest, held = worst(error(ours[key], right) for key, right in stock.items()), fit._survey.footprint
    whole = sum(parameter.nbytes for parameter in build(case).parameters())
    return {"error": largest, "dearest": chosen, "share of the weights": held.weights / whole}


def refusal(device):
    model = build(Case(variant="lora"))
    engine = Engine("fsdp1", model, device, OPTIONS)
    tighten(fit_of(model), -1)
    try:
        engine.model(**inputs(0, dist.get_rank(), device))
    except MemoryError as refused:
        return str(refused)
    return None


def main(output, *engines):
    device, results = start(), {}
    for name in engines:
        for variant in ("plain", "lora"):
            results[f"{name} {variant}"] = train(name, Case(variant=variant), device)
    results["refusal"] = refusal(device)
    Path(f"{output}{dist.get_rank()}").write_text(json.dumps(results))
    finish()


if __name__ == "__main__":
    main(*sys.argv[1:])
