"""Every loss, native and compat's, as a function of one set of tensors."""

import torch

from liger_dist import losses, ops
from liger_dist.compat import chunked_loss as chunked
from liger_dist.compat import transformers as liger
from liger_dist.compat.transformers import functional as fn
from tests.ops.layers import as_tuple

ROWS, LENGTH, WIDTH, CLASSES = 4, 3, 8, 11
SMALL = {"loss_scratch_mib": 2e-3}  # which makes more than one chunk in fp32


class Tensors:
    """The compiler cannot trace a `SimpleNamespace`."""

    def __init__(self, **tensors):
        for name, tensor in tensors.items():
            setattr(self, name, tensor)


def tensors(device="cpu", dtype=torch.float32, fill=None):
    """The same values in every type. `fill` is what stands at the masked positions. The last row has no others."""
    generator = torch.Generator().manual_seed(0)

    def randn(*shape):
        return (torch.randn(shape, generator=generator) * 16).round() / 32  # exact in 16 bits

    mask = torch.tensor([[1, 1, 1], [0, 1, 0], [1, 1, 0], [0, 0, 0]]).bool()
    ids = torch.randint(CLASSES, mask.shape, generator=generator)
    z, ref_z = randn(2, ROWS, LENGTH, CLASSES)
    by_token = {
        **dict(zip(("x", "ref_x"), randn(2, ROWS, LENGTH, WIDTH), strict=True)),
        **{"z": z, "ref_z": ref_z, "q": (ref_z + 3) / 32, "top": randn(ROWS, LENGTH, 2) / 4 - 2},
        **dict(zip(("logp", "old", "ref"), randn(3, ROWS, LENGTH) / 2 - 2, strict=True)),
        **{"ratio": 1 + randn(ROWS, LENGTH) / 4, "each": randn(ROWS, LENGTH)},
    }
    advantages, top_ids = randn(ROWS), (ids[..., None] + torch.tensor([1, 2])) % CLASSES
    if fill is not None:
        for value in by_token.values():
            value[~mask] = fill
        advantages[-1], ids[~mask], top_ids[~mask] = fill, 10**6, -5
    others = {"w": randn(CLASSES, WIDTH), "b": randn(CLASSES), "ref_w": randn(CLASSES, WIDTH), "a": advantages}
    found = {name: it.to(device, dtype) for name, it in (by_token | others | {"classes": 2 + randn(CLASSES)}).items()}
    labels = {"mask": mask, "ids": ids, "y": ids.masked_fill(~mask, -100), "top_ids": top_ids}
    labels["good"] = torch.tensor([True, False, True, False])
    return Tensors(**found, **{name: it.to(device) for name, it in labels.items()})


def flat(*given):
    return [it.flatten(0, 1) for it in given]


def spare(logits):
    """With the position that predicts nothing."""
    return torch.cat((logits, logits[:, :1]), 1)


def grpo(kind, level="token"):
    loss = chunked.LigerFusedLinearGRPOLoss(loss_type=kind, importance_sampling_level=level, max_completion_length=5)
    return "x w", lambda t: loss(t.x, t.w, t.ids, t.mask.float(), t.a, None, t.ref, t.old, vllm_is_ratio=t.ratio)[0]


def of_logits(**options):
    return "z", lambda t: liger.triton_grpo_loss(spare(t.z), t.old, t.ref, t.ids, t.each, t.mask, **options)[0]


def paired(loss):
    return "x w b", lambda t: loss(t.w, t.x, t.y, t.b)[0]


def taught(loss):
    return "x w", lambda t: loss(*flat(t.x), t.w, *flat(t.ref_x), t.ref_w, *flat(t.y))


RICH = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 3.0, "return_accuracy": True}
# The names of the tensors that get a gradient, and the loss. Its results may be a tuple, and need not be reduced.
OPS = {
    "linear": ("x w b", lambda t: ops.linear_cross_entropy(t.x, t.w, t.y, bias=t.b, **SMALL)),
    "linear weighted": (
        "x w each",
        lambda t: ops.linear_cross_entropy(t.x, t.w, t.y, token_weight=t.each, class_weight=t.classes, **RICH)[::2],
    ),
    "linear none": ("x w", lambda t: ops.linear_cross_entropy(t.x, t.w, t.y, reduction="none")),
    "logprobs": ("x w b", lambda t: ops.linear_logprobs(t.x, t.w, t.y, bias=t.b, temperature=0.7, entropy=True)),
    "distillation": ("x w", lambda t: ops.linear_distillation(t.x, t.w, t.ref_x, t.ref_w, t.y, hard_weight=0.3)),
    "logits": ("z", lambda t: ops.cross_entropy(t.z * 1, t.y, **RICH)[::2]),
    "logits in place": ("z", lambda t: ops.cross_entropy(t.z * 1, t.y, reduction="none", in_place=True)),
    "logits weighted": ("z", lambda t: ops.cross_entropy(t.z * 1, t.y, class_weight=t.classes, in_place=True)),
    "jsd": ("z ref_z", lambda t: ops.jsd(t.z, t.ref_z, beta=0.3, target=t.y)),
    "forward kl": ("z", lambda t: ops.jsd(t.z, t.ref_z, beta=0, target=t.y, reduction="none")),
    "kl_div": ("z q", lambda t: ops.kl_div(t.z[0], t.q[0], reduction="batchmean")),
    "tvd": ("z", lambda t: fn.liger_tvd(*flat(t.z, t.ref_z + 1 / 64, t.y))),
    "tvd none": ("z", lambda t: fn.liger_tvd(*flat(t.z, t.ref_z + 1 / 64, t.y), reduction="none")),
    "ce and tvd": ("z", lambda t: liger.LigerFusedCETVDLoss()(*flat(t.z, t.ref_z, t.y))),
    "linear kl": ("x w", lambda t: fn.liger_fused_linear_kl_div(*flat(t.x), t.w, *flat(t.q, t.y))),
    "linear jsd": taught(chunked.LigerFusedLinearJSDLoss(return_soft_hard_loss=True)),
    "cosine": taught(chunked.LigerFusedLinearCosineSimilarityLoss()),
    "score centring": (
        "x w",
        lambda t: fn.liger_fused_linear_score_centering(t.x, t.w, t.ids, t.mask, t.a, t.old, t.top_ids, t.top)[0],
    ),
    "grpo of logits": of_logits(),
}
# These are plain PyTorch on top of the others.
ON_TOP = {
    "Liger's dpo": ("x w", lambda t: chunked.LigerFusedLinearDPOLoss()(t.w, t.x, t.y, None, t.ref_x, t.ref_w)[0]),
    "Liger's orpo": ("x w", lambda t: chunked.LigerFusedLinearORPOLoss()(t.w, t.x, t.y, None, t.y)[0]),
    "Liger's cpo": paired(chunked.LigerFusedLinearCPOLoss()),
    "Liger's simpo": paired(chunked.LigerFusedLinearSimPOLoss()),
    "Liger's kto": ("x w", lambda t: chunked.LigerFusedLinearKTOLoss()(t.x, t.w, t.y, None, t.good)[0]),
    **{f"Liger's {it}": grpo(it) for it in ("grpo", "bnpo", "dr_grpo", "dapo", "luspo", "cispo", "sapo", "vespo")},
    "Liger's luspo by sequence": grpo("luspo", "sequence"),
    "luspo of logits": of_logits(loss_type="luspo", importance_sampling_level="sequence", reduce=True),
    "dpo": ("logp", lambda t: losses.dpo(t.logp, t.ref, t.mask.long(), kind="ipo")[0]),
    "orpo": ("logp", lambda t: losses.orpo(t.logp, t.mask)[0]),
    "cpo": ("logp", lambda t: losses.cpo(t.logp, t.mask)[0]),
    "simpo": ("logp", lambda t: losses.simpo(t.logp, t.mask)[0]),
    "kto": ("logp", lambda t: losses.kto(t.logp, t.ref, t.mask, t.good)[0]),
    **{
        f"grpo {kind} {ratio}": (
            "logp",
            lambda t, options={"kind": kind, "ratio": ratio, "beta": 0.1}: losses.grpo(
                t.logp, t.each, t.mask, old=t.old, reference=t.ref, sampler_ratio=t.ratio, **options
            )[0],
        )
        for kind, ratio in (("clip", "sequence"), ("cispo", "token"), ("sapo", "sequence"), ("vespo", "token"))
    },
}
CASES = OPS | ON_TOP


def bound(name, t, table=CASES):
    """The loss as one number that is not linear in the results, and the leaves that it is a function of."""
    (names, function), given = table[name], dict(vars(t))

    def loss(*inputs, **replaced):
        results = function(Tensors(**given | dict(zip(names.split(), inputs, strict=True)) | replaced))
        wide = (it.to(torch.promote_types(it.dtype, torch.float32)) for it in as_tuple(results))
        return sum((it + it.square() / 8).sum() for it in wide)

    return loss, tuple(getattr(t, it).clone().requires_grad_() for it in names.split())
