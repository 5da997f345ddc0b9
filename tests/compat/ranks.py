"""Run on two ranks: the losses over a split vocabulary, score centring under FSDP2, and the ORPO trainer under FSDP."""

import sys
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from liger_dist import ops
from liger_dist.compat import transformers as liger
from liger_dist.compat.transformers import functional as fn
from tests.compare import assert_close
from tests.compat.test_trainer import orpo_trainer, pairs
from tests.engines.support import LEARNING_RATE, Engine
from tests.leaving import leave
from tests.support import padded, tiny


def split_vocabulary(rank):
    whole, target = torch.randn(3, 2, 10, dtype=torch.float64), torch.tensor([[1, 7], [-100, 9], [4, 5]])
    own, counted, logprobs = slice(5 * rank, 5 * rank + 5), target != -100, whole.log_softmax(-1)
    hot = F.one_hot(target.clamp(min=0), 10)
    for formula in ("pytorch", "megatron"):
        for mode, over, classes in (("global", slice(None), 10), ("partition", own, 5)):
            share, logits = 0.1 * (classes / (classes - 1) if formula == "megatron" else 1), whole[..., own].float()
            module = liger.LigerVocabParallelCrossEntropy(-100, 0.1, "none", formula, mode)
            loss = module(logits.requires_grad_(), target, dist.group.WORLD)
            assert_close(
                loss, -((1 - share) * (logprobs * hot).sum(-1) + share * logprobs[..., over].mean(-1)) * counted
            )
            right = (logprobs.exp() - (1 - share) * hot.double() - share / classes) * counted[..., None]
            assert_close(torch.autograd.grad(loss.sum(), logits)[0], right[..., own])

    x, w, target, counted = (
        torch.randn(6, 8).requires_grad_(),
        torch.randn(10, 8).requires_grad_(),
        target.flatten(),
        counted.flatten(),
    )
    found = fn.liger_fused_linear_scaled_cross_entropy_tp(x, w[own], target, dist.group.WORLD, 2.0, return_entropy=True)
    logprobs = (x.double() @ w.double().T / 2).log_softmax(1)
    right = F.nll_loss(logprobs, target, reduction="none"), -(logprobs.exp() * logprobs).sum(1) * counted
    assert_close(torch.stack(found), torch.stack(right))
    ours, exact = (torch.autograd.grad((nll + 2 * entropy).sum(), (x, w)) for nll, entropy in (found, right))
    assert_close(ours[0], exact[0])
    assert_close(ours[1][own], exact[1][own])


def split_vocabulary_under_autograds_machinery(rank):
    x, w, target = torch.randn(4, 8).double(), torch.randn(10, 8).double(), torch.tensor([1, -100, 7, 4])
    own = slice(0, 3) if rank == 0 else slice(3, 10)

    def results(loss, w):
        found = [torch.func.jvp(lambda x: loss(x, w, target), (x,), (x.cos(),))[1]]
        found.append(torch.func.vmap(torch.func.grad(loss), (0, None, 0))(x[:, None], w, target[:, None].abs() % 10))
        leaves = x.clone().requires_grad_(), w.clone().requires_grad_()
        value = loss(*leaves, target) ** 2
        found += (torch.autograd.grad(factor * value, leaves[0], retain_graph=True)[0] for factor in (2, -3))
        # Each rank adds its own rows' part of the penalty.
        penalty = sum(it.square().sum() for it in torch.autograd.grad(value, leaves, create_graph=True))
        return *found, *torch.autograd.grad(penalty, leaves)

    *right, of_weight = results(lambda x, w, y: F.cross_entropy(x @ w.T, y, label_smoothing=0.1), w)
    split = partial(ops.linear_cross_entropy, group=dist.group.WORLD, label_smoothing=0.1)
    for found, wanted in zip(results(split, w[own]), (*right, of_weight[own]), strict=True):
        assert_close(found, wanted)


def a_second_backward_under_fsdp2():
    """ZeRO-3 and FSDP1 take none through an unpatched model either."""
    stock, inputs = tiny(), padded([11, 6])
    (4 * stock(**inputs).loss).backward()
    engine = Engine("fsdp2", tiny(), torch.device("cpu"), {"activations": "keep"})
    loss = engine.model(**inputs).loss
    loss.backward(retain_graph=True)
    engine.backward_and_step(3 * loss)
    found = engine.weights()
    for name, right in stock.named_parameters():
        assert_close((right - found[name]) / LEARNING_RATE, right.grad, 1e-4, name)


def score_centering(rank):
    head, x, ids = torch.nn.Linear(8, 10, bias=False), torch.randn(2, 3, 8), torch.randint(10, (2, 3))
    mask, advantages, sampler = (
        torch.tensor([[1, 1, 1], [1, 0, 0]]),
        torch.randn(2),
        torch.randn(2, 3, 10).log_softmax(-1),
    )
    logprobs = head(x).double().log_softmax(-1)
    score = logprobs.gather(-1, ids[..., None])[..., 0] - (sampler.exp() * logprobs).sum(-1)
    (right,) = torch.autograd.grad(-(advantages[:, None] * score * mask).sum() / 4, head.weight)
    fully_shard(head, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    batch = ids, mask, advantages, sampler.gather(-1, ids[..., None])[..., 0], *sampler.topk(10)[::-1]
    loss, _ = fn.liger_fused_linear_score_centering(x[rank, None], head.weight, *(it[rank, None] for it in batch))
    loss.backward()
    assert_close(head.weight.grad.full_tensor(), right)


def sharded_norm():
    x, weight, mesh = torch.randn(3, 8).requires_grad_(), torch.randn(8), dist.device_mesh.init_device_mesh("cpu", (2,))
    sharded = distribute_tensor(x.detach(), mesh, [Shard(1)]).requires_grad_()
    found, right = fn.liger_rms_norm(sharded, weight, 0.1), F.rms_norm(x.double(), (8,), weight.double(), 0.1)
    (found.sum() + right.sum()).backward()
    assert_close(found, right)
    assert_close(sharded.grad.full_tensor(), x.grad)


def orpo(rank, folder):
    from trl.experimental.orpo import ORPOTrainer

    from liger_dist.compat.transformers.trainer import LigerORPOTrainer

    stock, ours = (orpo_trainer(kind, folder) for kind in (ORPOTrainer, LigerORPOTrainer))
    batches = [pairs(stock, rows) for rows in ((0, 1), (2, 3))]
    expected = [stock.compute_loss(stock.model, batch) for batch in batches]
    (sum(expected) / 2).backward()
    for version in (1, 2):
        model = tiny(vocab_size=102)
        units = [*model.model.layers, model.lm_head]
        if version == 1:
            policy = ModuleWrapPolicy({type(units[0])})
            model = FullyShardedDataParallel(
                model, auto_wrap_policy=policy, device_id=torch.device("cpu"), use_orig_params=True
            )
        else:
            for unit in (*units, model):
                fully_shard(unit, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
        loss = ours.compute_loss(model, batches[rank])
        loss.backward()
        assert_close(loss, expected[rank])
        with FullyShardedDataParallel.summon_full_params(model, with_grads=True) if version == 1 else torch.no_grad():
            for found, right in zip(model.parameters(), stock.model.parameters(), strict=True):
                assert_close(found.grad.full_tensor() if isinstance(found, DTensor) else found.grad, right.grad)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    split_vocabulary(dist.get_rank())
    split_vocabulary_under_autograds_machinery(dist.get_rank())
    a_second_backward_under_fsdp2()
    score_centering(dist.get_rank())
    sharded_norm()
    orpo(dist.get_rank(), sys.argv[1])
    print("all checked")
    leave()
