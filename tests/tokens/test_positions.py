"""Only positions that start again begin a document."""

import pytest
import torch

import liger_dist
from tests.compare import assert_close
from tests.support import assert_same_step, batch, gradients_of, pair, tiny

PLACES = torch.arange(12)
ONE_DOCUMENT = {"offset": PLACES + 7, "skip": PLACES + 40 * (PLACES > 5), "halved": PLACES / 2, "floored": PLACES // 2}


@pytest.mark.parametrize(("positions", "call"), [*((it, {}) for it in ONE_DOCUMENT), ("skip", {"use_cache": False})])
@pytest.mark.parametrize("options", [{}, {"activations": "layer"}, {"activations": "fit", "attention": False}])
def test_positions_that_skip_or_are_scaled_give_stocks_step(positions, options, call):
    stock, fused, _ = pair(options=options)
    assert_same_step(stock, fused, **batch(2, 12), position_ids=ONE_DOCUMENT[positions].expand(2, -1), **call)


@pytest.mark.parametrize("how", ["lean", "layer", "compiled"])
def test_documents_that_skip_inside_are_each_one(how):
    documents = [torch.tensor(it)[None] for it in ([0, 1, 9, 10], [0], [0, 3, 4], [2, 3, 30, 31])]
    stock, fused, inputs = tiny(), tiny(), batch(1, 12)
    labels = inputs["input_ids"].index_fill(1, torch.tensor([0, 4, 5, 8]), -100)
    liger_dist.apply(fused, activations="lean" if how == "compiled" else how)
    torch.compiler.reset()
    model = torch.compile(fused, backend="eager") if how == "compiled" else fused
    loss = model(inputs["input_ids"], labels=labels, position_ids=torch.cat(documents, 1)).loss
    parts = zip(inputs["input_ids"].split([4, 1, 3, 4], 1), documents, strict=True)
    right = sum(stock(ids, labels=ids, position_ids=places, num_items_in_batch=8).loss for ids, places in parts)
    for found, wanted in zip(gradients_of(fused, loss).values(), gradients_of(stock, right).values(), strict=True):
        assert_close(found, wanted)
