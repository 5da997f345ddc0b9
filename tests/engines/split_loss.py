"""On each rank: `group=` of the two cross-entropy ops against float64 on the whole vocabulary."""

import os
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from liger_dist import ops
from liger_dist.ops._cross_entropy_rows import RowOptions
from liger_dist.ops._logits_loss import logits_values
from liger_dist.ops._tokens import Labels
from liger_dist.ops._vocabulary_parallel import shard_in
from tests import interpreter
from tests.compare import TOLERANCE, assert_close
from tests.engines.collectives import Collectives
from tests.engines.support import finish, start
from tests.ops.test_cross_entropy import DTYPES, problem, random_options, reference


def own_part(rng, vocabulary):
    ends = [0, *sorted(rng.sample(range(1, vocabulary), dist.get_world_size() - 1)), vocabulary]
    return slice(*ends[dist.get_rank() :][:2])


def any_options_on_uneven_shards(device, seed):
    rng, dtype = random.Random(seed), DTYPES[seed % 3]
    torch.manual_seed(seed)
    vocabulary, shape = rng.choice([5, 70, 200]), rng.choice([(7,), (2, 6)])
    hidden, weight, bias, target = problem(device, dtype, shape, 16, vocabulary, ignored=rng.choice([0, 0.4]))
    options, part = random_options(rng, device, target, vocabulary), own_part(rng, vocabulary)
    wide = [tensor.detach().double().requires_grad_() for tensor in (hidden, weight, bias)]
    expected = reference(logits := F.linear(*wide), target, **options)
    grad = torch.rand_like(expected) + 0.5
    *rights, of_logits = torch.autograd.grad(expected, [*wide, logits], grad)
    own = [hidden, *(tensor.detach()[part].requires_grad_() for tensor in (weight, bias))]
    split = {"group": dist.group.WORLD, **options}
    loss = ops.linear_cross_entropy(*own[:2], target, bias=own[2], loss_scratch_mib=rng.choice([1, 2e-3]), **split)
    assert_close(loss, expected, TOLERANCE[dtype], "loss")
    found = torch.autograd.grad(loss, own, grad.float())
    assert_close(found[0], rights[0], TOLERANCE[dtype], "the hidden states' gradient")
    for ours, right in zip(found[1:], rights[1:], strict=True):
        whole = right.clone()
        whole[part] = ours.double()
        assert_close(whole, right, TOLERANCE[dtype], "a shard's gradient")
    columns = logits.detach().float()[..., part].requires_grad_()
    assert_close(loss := ops.cross_entropy(columns, target, **split), expected, 1e-5, "loss of logits")
    whole = of_logits.clone()
    whole[..., part] = torch.autograd.grad(loss, columns, grad.float())[0].double()
    assert_close(whole, of_logits, 1e-5, "the logits' gradient")


def every_value_with_ties_and_masks(device):
    torch.manual_seed(0)
    logits, target = torch.randint(3, (40, 12), device=device).float(), torch.randint(6, (40,), device=device)
    options, part = RowOptions(accuracy=True, entropy=True, moments=True), own_part(random.Random(0), 12)
    tokens, grad = Labels(target, -100).tokens(12, device), torch.rand(2, 40, device=device)
    shard = shard_in(dist.group.WORLD, part.stop - part.start, target, device)
    for masked in (0, 6):
        logits[:, 12 - masked :] = -torch.inf
        whole, own = logits.double().requires_grad_(), logits[:, part].clone().requires_grad_()
        right, ours = logits_values(whole, tokens, options), logits_values(own, tokens, options, shard)
        torch.testing.assert_close(ours, right.float())
        assert ours[3].tolist() == (logits.argmax(1) == target).tolist()
        of_whole = torch.autograd.grad(right[:2], whole, grad.double())[0]
        torch.testing.assert_close(torch.autograd.grad(ours[:2], own, grad)[0], of_whole[:, part].float())


def no_label_counts(device):
    hidden, weight, _, target = problem(device)
    loss = ops.linear_cross_entropy(hidden, weight, target.fill_(-100), group=dist.group.WORLD)
    assert loss == 0 and not any(grad.any() for grad in torch.autograd.grad(loss, (hidden, weight)))


def all_ranks_raise_or_none(device):
    (hidden, weight, _, target), rank, group = problem(device), dist.get_rank(), dist.group.WORLD
    with pytest.raises(ValueError, match="different labels"):
        ops.linear_cross_entropy(hidden, weight, target.fill_(rank), group=group)
    with pytest.raises(ValueError, match="at least one"):
        ops.linear_cross_entropy(hidden, weight[:rank], target.fill_(0), group=group)
    with pytest.raises(ValueError, match=f"outside the vocabulary of {70 * group.size()}"):
        ops.linear_cross_entropy(hidden, weight, target.fill_(999), group=group)
    with pytest.raises(TypeError, match="ProcessGroup"):
        ops.cross_entropy(hidden, target, group="tp")


def chunks_add_no_traffic(device):
    torch.manual_seed(0)
    (hidden, weight, _, target), seen = problem(device, shape=(24,), ignored=0), []
    for scratch in (1, 2e-3):
        with Collectives() as counter:
            ops.linear_cross_entropy(
                hidden, weight, target, group=dist.group.WORLD, loss_scratch_mib=scratch
            ).backward()
        seen.append((counter.calls, counter.bytes))
    assert seen[0] == seen[1] and seen[0][0] == {"allgather": 2, "allreduce": 1}
    numbers = (dist.get_world_size() + 1) * (3 * 8 + 24 * 2 * 4)
    assert seen[0][1] == {"allgather": numbers, "allreduce": hidden.nbytes}


def check(device):
    """On the PyTorch path, and then on the kernels."""
    for place in (torch.device("cpu"), device):
        for seed in range(12):
            any_options_on_uneven_shards(place, seed)
        every_value_with_ties_and_masks(place)
        no_label_counts(place)
        all_ranks_raise_or_none(place)
        chunks_add_no_traffic(place)
        if device.type == "cpu":
            os.environ["TRITON_INTERPRET"] = "1"
    os.environ.pop("TRITON_INTERPRET", None)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        interpreter.install()
    check(start())
    finish()
