"""A packed row is the same function in every mode: old log-probabilities and an evaluation see what is trained."""

from contextlib import nullcontext

import pytest
import torch

from tests.compare import assert_close
from tests.support import packed, pair

LENGTHS = [5, 1, 6]


def packed_row():
    return {name: packed(LENGTHS)[name] for name in ("input_ids", "position_ids")}


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
def test_documents_stay_apart_in_any_mode(kind):
    (stock, fused, _), inputs = pair(kind), packed_row()
    right = torch.cat([stock(ids).logits for ids in inputs["input_ids"].split(LENGTHS, 1)], 1)
    for training in (True, False):
        for mode in (nullcontext, torch.no_grad, torch.inference_mode):
            with mode():
                assert_close(fused.train(training)(**inputs).logits, right, 2e-5)


@torch.no_grad()
def test_its_cache_is_refused_unless_the_call_asks_for_it():
    (stock, fused, _), inputs, more = pair(), packed_row(), torch.tensor([[7]])
    output = fused.eval()(**inputs, output_hidden_states=True)
    assert [*output] == [*stock(**inputs, output_hidden_states=True)]
    for _ in range(2):
        with pytest.raises(RuntimeError, match="use_cache=True"):
            fused(more, past_key_values=output.past_key_values)
    for given in (inputs | {"use_cache": True}, inputs | {"position_ids": torch.arange(sum(LENGTHS))[None]}):
        found, right = (it(more, past_key_values=it(**given).past_key_values).logits for it in (fused, stock))
        assert_close(found, right)
