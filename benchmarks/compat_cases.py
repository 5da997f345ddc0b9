"""One call for each of Liger's names, which `compat` makes with both libraries."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

Case = tuple[Any, ...]  # what to call, and its arguments


@dataclass
class Maker:
    """Makes a case's tensors, and its callable from the library at `root`."""

    root: str
    device: str
    dtype: torch.dtype = torch.bfloat16
    length: int = 2048  # of four rows; the losses take fewer tokens
    width: int = 4096
    vocabulary: int = 128256

    def find(self, path: str) -> Any:
        module, _, name = path.rpartition(".")
        return getattr(import_module(f"{self.root}.{module or 'transformers'}"), name)

    def function(self, name: str, **options: Any) -> Any:
        return partial(self.find(f"transformers.functional.liger_{name}"), **options)

    def module(self, path: str, *arguments: Any, **options: Any) -> nn.Module:
        with torch.device(self.device):
            module = self.find(path)(*arguments, **options)
        generator = torch.Generator(self.device).manual_seed(1)
        for _, it in sorted(module.named_parameters()):
            values = torch.randn(it.shape, generator=generator, device=self.device)
            it.data = (values * it.shape[-1] ** -0.5 if it.ndim > 1 else 1 + values / 8).to(self.dtype)
        torch.manual_seed(2)  # the constructors draw different amounts
        return module

    def constant(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def new(self, *shape: int) -> Tensor:
        return self.constant(*shape).requires_grad_()

    def hidden(self, *more: int) -> Tensor:
        return self.new(4, self.length, *(more or (self.width,)))

    def untied(self, *shape: int) -> Tensor:
        """In fp32. Among bf16's few values some lie just on sparsemax's threshold, where its gradient jumps."""
        return torch.randn(shape, device=self.device, requires_grad=True)

    def parameter(self, *shape: int) -> Tensor:
        return nn.Parameter(self.constant(*shape) * shape[-1] ** -0.5)

    def head(self, *shape: int) -> tuple[Tensor, Tensor]:
        return self.new(*shape, self.width // 2), self.parameter(self.vocabulary, self.width // 2)

    def teacher(self, *shape: int) -> list[Tensor]:
        return [it.detach() for it in self.head(*shape)]

    def labels(self, *shape: int) -> Tensor:
        return torch.randint(self.vocabulary, shape, device=self.device)

    def logits(self) -> Tensor:
        return self.constant(self.length, self.vocabulary)


def _paired(name: str, m: Maker, **options: Any) -> Case:
    shape = 4, m.length // 2
    reference = (None, *m.teacher(*shape)) if name == "DPO" else ()
    return _chunked(name, m, **options), *m.head(*shape)[::-1], m.labels(*shape), *reference


def _chunked(name: str, m: Maker, **options: Any) -> nn.Module:
    return m.module(f"chunked_loss.LigerFusedLinear{name}Loss", compiled=m.device != "cpu", **options)


def _kto(m: Maker) -> Case:
    shape, good = (4, m.length // 2), torch.arange(4, device=m.device) % 2 == 0
    loss = _chunked("KTO", m, use_ref_model=True, average_log_prob=True)
    return loss, *m.head(*shape), m.labels(*shape), None, good, *m.teacher(*shape)


def _grpo(m: Maker) -> Case:
    shape = 4, m.length // 2
    sampled = m.labels(*shape), torch.ones(shape, device=m.device), m.constant(4).float()
    return _chunked("GRPO", m), *m.head(*shape), *sampled, None, None, None, *m.teacher(*shape)


def _grpo_of_logits(m: Maker) -> Case:
    loss, shape = m.find("transformers.grpo_loss.triton_grpo_loss"), (4, m.length // 4)
    sampled = m.constant(*shape).float() / 4 - 12, m.labels(*shape), m.constant(4).float()
    return partial(loss, reduce=True), m.new(4, shape[1] + 1, m.vocabulary), None, *sampled


def _taught(loss: nn.Module, m: Maker) -> Case:
    return loss, *m.head(2 * m.length), *m.teacher(2 * m.length), m.labels(2 * m.length)


def _score_centering(m: Maker) -> Case:
    shape = 4, m.length // 2
    ids, top = m.labels(*shape), m.constant(*shape, 8).float() / 4 - 4
    head = (ids[..., None] + torch.arange(8, device=m.device)) % m.vocabulary
    sampled = ids, torch.ones_like(ids), m.constant(4).float(), top[..., 0], head, top
    return m.module("LigerFusedLinearScoreCenteringLoss"), *m.head(*shape), *sampled


def _mlp(name: str, m: Maker) -> Case:
    sizes = {"hidden_size": m.width, "intermediate_size": m.width * 7 // 2, "mlp_multipliers": (0.7, 1.3)}
    config = SimpleNamespace(**sizes, hidden_act="gelu_new" if "GEGLU" in name else "silu")
    return m.module(name, config, *((4,) if "Tiled" in name else ())), m.hidden()


def _rope(name: str, m: Maker) -> Case:
    q, k, angles = (
        m.hidden(m.width // 128 or 2, 128),
        m.hidden(m.width // 512 or 1, 128),
        m.constant(3, 4, m.length, 64),
    )
    if "llama4" in name:
        table = torch.polar(torch.ones_like(angles[0, :1], dtype=torch.float32), angles[0, :1].float())
        return m.find(name), q, k, table if "text" in name else table[0, :, None]
    q, k = (it.detach().transpose(1, 2).requires_grad_() for it in (q, k))
    cos, sin = angles.cos().tile(2), angles.sin().tile(2)
    if name == "mrope":
        return m.function("qwen2vl_mrope"), q, k, cos, sin, [16, 24, 24]
    return m.find(name), q, k, cos[0], sin[0]


def _streams(name: str, m: Maker) -> Case:
    x = m.new(2 * m.length, 4, m.width)
    weights, mix = (m.constant(len(x), *shape).float().requires_grad_() for shape in ((4,), (4, 4)))
    if name == "mhc_coeffs":
        small = (nn.Parameter(m.constant(*shape).float()) for shape in ((24,), (), (), ()))
        return m.function(name, allow_fp32=True), x, nn.Parameter(m.constant(4 * m.width, 24) / 128), *small
    return m.function(name), x, *((weights,) if name == "mhc_pre" else (m.new(len(x), m.width), weights, mix))


def _hyper_connected(m: Maker) -> Case:
    layer = nn.Linear(m.width, m.width, False, m.device, m.dtype)
    with torch.device(m.device):
        module = m.find("LigerMHC")(layer, hc=4, c=m.width, phi_dtype=m.dtype, allow_fp32=True)
    return module, m.new(2 * m.length, 4, m.width)


def _ternary(m: Maker) -> Case:
    a = torch.randint(-128, 128, (m.length, max(m.width, 1024)), device=m.device, dtype=torch.int8)
    packed = torch.randint(256, (a.shape[1] // 4, m.width), device=m.device, dtype=torch.uint8)
    return m.find("ops.experimental.mm_int8int2.matmul"), a, packed


def _multi_token(m: Maker, sparse: bool) -> Case:
    module, scores = (
        m.module("LigerMultiTokenAttention", 4, 4, 3, padding=1, sparse=sparse),
        m.new(4, 4, *[m.length // 2] * 2),
    )
    return (module.float(), m.untied(*scores.shape)) if sparse else (module, scores)


_MLPS = "MLP FalconH1MLP SwiGLUMLP GEGLUMLP Phi3SwiGLUMLP FalconH1SwiGLUMLP BlockSparseTop2MLP Qwen3MoeSwiGLUMLP"
_MLPS += " SwiGLUMLPForMuseGlimmer TiledSwiGLUMLP TiledGEGLUMLP"
_NORMS = "DyT", "RMSNorm", "RMSNormForMuseGlimmer", "RMSNormForMuseGlimmerTextCentered", "LayerNorm"

# Those for which Liger compiles longest come first, so that each gets a shard of its own. Its experts autotune for
# minutes, and are left out.
CASES: dict[str, Callable[[Maker], Case]] = {
    "DPO": partial(_paired, "DPO", average_log_prob=True),
    "ORPO": partial(_paired, "ORPO"),
    "CPO": partial(_paired, "CPO", average_log_prob=True),
    "SimPO": partial(_paired, "SimPO"),
    "KTO": _kto,
    "JSDLoss": lambda m: _taught(_chunked("JSD", m, return_soft_hard_loss=True), m),
    "Cosine": lambda m: _taught(_chunked("CosineSimilarity", m, return_soft_hard_loss=True), m),
    "int8 x int2": _ternary,
    "GRPO": _grpo,
    "MHC": _hyper_connected,
    **{name: lambda m, name=name: (m.module(f"Liger{name}", m.width), m.hidden()) for name in _NORMS},  # type: ignore[misc]
    **{name: partial(_mlp, f"Liger{name}") for name in _MLPS.split()},
    **{name: partial(_streams, name) for name in ("mhc_coeffs", "mhc_pre", "mhc_post_res")},
    "CrossEntropy": lambda m: (m.module("LigerCrossEntropyLoss"), m.logits().requires_grad_(), m.labels(m.length)),
    "CrossEntropy in place": lambda m: (
        m.function("cross_entropy", in_place=True, return_predicted_tokens=True),
        m.logits().requires_grad_(),
        m.labels(m.length),
    ),
    "VocabParallel": lambda m: (
        m.module("LigerVocabParallelCrossEntropy", label_smoothing=0.1),
        m.logits()[:, None].requires_grad_(),
        m.labels(m.length, 1),
    ),
    "LinearCrossEntropy": lambda m: (
        m.function("fused_linear_cross_entropy"),
        *m.head(4 * m.length),
        m.labels(4 * m.length),
    ),
    "LinearJSD": lambda m: _taught(m.module("LigerFusedLinearJSD"), m),
    "LinearKLDiv": lambda m: (m.module("LigerFusedLinearKLDivLoss"), *m.head(m.length), m.logits().softmax(1)),
    "ScoreCentering": _score_centering,
    "triton_grpo_loss": _grpo_of_logits,
    "KLDIV": lambda m: (
        m.module("LigerKLDIVLoss", reduction="batchmean"),
        m.logits().log_softmax(1).requires_grad_(),
        m.logits().softmax(1),
    ),
    "JSD": lambda m: (m.module("LigerJSD"), m.logits().log_softmax(1).requires_grad_(), m.logits().log_softmax(1)),
    "TVD": lambda m: (m.module("LigerTVDLoss"), m.logits().softmax(1).requires_grad_(), m.logits().softmax(1)),
    "CETVD": lambda m: (m.module("LigerFusedCETVDLoss"), m.logits().requires_grad_(), m.logits(), m.labels(m.length)),
    "FusedAddRMSNorm": lambda m: (m.module("LigerFusedAddRMSNorm", m.width), m.hidden(), m.hidden()),
    "ModulatedRMSNorm": lambda m: (
        m.module("LigerModulatedRMSNorm", m.width),
        m.hidden(),
        m.new(4, m.width),
        m.new(4, m.width),
    ),
    "ModulatedRMSNorm by token": lambda m: (
        m.module("LigerModulatedRMSNorm", m.width),
        m.hidden(),
        m.hidden(),
        m.hidden(),
    ),
    "PolyNorm": lambda m: (m.module("LigerPolyNorm"), m.hidden()),
    "GroupNorm": lambda m: (m.module("transformers.group_norm.LigerGroupNorm", m.length, m.length // 8), m.hidden()),
    "ReLUSquared": lambda m: (m.module("LigerReLUSquared"), m.hidden(4 * m.width)),
    **{
        name: lambda m, name=name: (m.function(name), m.hidden(3 * m.width), m.hidden(3 * m.width))
        for name in ("swiglu", "geglu")
    },  # type: ignore[misc]
    "Softmax": lambda m: (m.module("LigerSoftmax"), m.hidden()),
    "Softmax wide": lambda m: (m.module("LigerSoftmax"), m.logits().requires_grad_()),
    "Sparsemax": lambda m: (m.module("LigerSparsemax"), m.untied(4, m.length, m.width)),
    "Embedding": lambda m: (
        m.module("transformers.experimental.LigerEmbedding", m.vocabulary, m.width // 2),
        m.labels(4, m.length),
    ),
    "MultiTokenAttention": partial(_multi_token, sparse=False),
    "MultiTokenAttention sparse": partial(_multi_token, sparse=True),
    "neighborhood": lambda m: (
        m.function("fused_neighborhood_attention"),
        *(m.new(2, 4, m.length, 64) for _ in range(3)),
    ),
    "attn_res": lambda m: (
        m.function("attn_res"),
        m.new(8, 2, m.length, m.width),
        m.parameter(m.width),
        nn.Parameter(m.constant(m.width)),
    ),
    "rope": partial(_rope, "liger_rotary_pos_emb"),
    "mrope": partial(_rope, "mrope"),
    "llama4 text rope": partial(_rope, "liger_llama4_text_rotary_pos_emb"),
    "llama4 vision rope": partial(_rope, "liger_llama4_vision_rotary_pos_emb"),
}
