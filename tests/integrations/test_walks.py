import pytest
import torch
from torch import nn

from liger_dist.integrations.walks import without_needless_train


@pytest.mark.parametrize("was_training", [False, True])
def test_a_compiled_model_is_put_in_training_mode(was_training):
    model = torch.compile(inner := nn.Sequential(nn.Linear(2, 2)).train(was_training), backend="eager")
    with without_needless_train(model):
        assert model.train() is model
    assert model.training and all(it.training for it in inner.modules())
    model.eval()
    assert not any(it.training for it in inner.modules())
