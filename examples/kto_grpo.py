"""KTO and GRPO in a loop of your own, on a toy task: a small random model learns to answer with even ids.

    python examples/kto_grpo.py

For a real job, load a model and pass the DeepSpeed engine or the FSDP model wherever `policy` is scored.
"""

import copy
from collections.abc import Callable

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel

import liger_dist
from liger_dist import losses

VOCABULARY, PROMPT, ANSWER, GROUP = 32, 3, 4, 8
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def prompts(count: int) -> Tensor:
    return torch.randint(VOCABULARY, (count, PROMPT), device=DEVICE)


def answers_only(ids: Tensor) -> Tensor:
    labels = ids.clone()
    labels[:, :PROMPT] = -100
    return labels


def reward(ids: Tensor) -> Tensor:
    return (ids[:, PROMPT:] % 2 == 0).float().mean(1)


def sample(policy: PreTrainedModel, ids: Tensor) -> Tensor:
    return policy.generate(ids, attention_mask=torch.ones_like(ids), do_sample=True, max_new_tokens=ANSWER)


def kto_loss(policy: PreTrainedModel, reference: PreTrainedModel) -> Tensor:
    desirable = torch.rand(16, device=DEVICE) < 0.5
    answers = 2 * torch.randint(VOCABULARY // 2, (16, ANSWER), device=DEVICE) + ~desirable[:, None]
    ids = torch.cat((prompts(16), answers), 1)
    labels = answers_only(ids)
    with torch.no_grad():
        frozen = liger_dist.logprobs(reference, ids, labels)
        # The reference point: how far the policy has moved on answers that belong to other prompts.
        mixed = torch.cat((ids[:, :PROMPT], answers.roll(1, 0)), 1)
        now, before = (liger_dist.logprobs(model, mixed, answers_only(mixed)) for model in (policy, reference))
        kl = (now - before).sum(1).mean()  # with several ranks, average it over them
    logprobs = liger_dist.logprobs(policy, ids, labels)
    return losses.kto(logprobs, frozen, losses.label_mask(labels), desirable, kl=kl)[0]


def grpo_loss(policy: PreTrainedModel, reference: PreTrainedModel) -> Tensor:
    ids = sample(policy, prompts(4).repeat_interleave(GROUP, 0))
    labels, rewards = answers_only(ids), reward(ids).view(-1, GROUP)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    with torch.no_grad():
        frozen = liger_dist.logprobs(reference, ids, labels)
    # To take several steps on these samples, keep the first step's log-probabilities and pass them as `old`.
    logprobs = liger_dist.logprobs(policy, ids, labels)
    return losses.grpo(logprobs, advantages.flatten(), losses.label_mask(labels), reference=frozen, beta=0.02)[0]


def train(loss: Callable[[PreTrainedModel, PreTrainedModel], Tensor], steps: int = 25) -> tuple[float, float]:
    """The mean reward before and after."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    policy = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=VOCABULARY, eos_token_id=None, **sizes)).to(DEVICE)
    reference = copy.deepcopy(policy).eval()
    liger_dist.apply(policy)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-2)
    for _ in range(steps):
        loss(policy, reference).backward()
        optimizer.step()
        optimizer.zero_grad()
    before, after = (reward(sample(model, prompts(256))).mean().item() for model in (reference, policy))
    return before, after


if __name__ == "__main__":
    for name, loss in (("KTO", kto_loss), ("GRPO", grpo_loss)):
        print("{}: mean reward {:.2f} before, {:.2f} after".format(name, *train(loss)))
