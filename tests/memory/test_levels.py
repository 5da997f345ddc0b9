"""The activation levels in one process: stock's gradients, the bytes kept, and the work repeated."""

import gc
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import liger_dist
from liger_dist.config import LEVELS
from liger_dist.fuse.layer import offloader_of
from liger_dist.memory import offload
from liger_dist.memory.checkpoint import Recompute
from scripts.sweep.meter import Meter
from tests.compare import error
from tests.conftest import GPU
from tests.support import assert_same_step, batch, packed, padded, pair, step, tiny

DEVICE = "cuda" if GPU else "cpu"
# A GPU has fused attention for grouped heads in 16 bits only.
COUNTED = torch.bfloat16 if GPU else torch.float32
levels = pytest.mark.parametrize("level", LEVELS)


def at(level):
    return {"activations": level, "mlp_tile_tokens": 16}


def with_lora(model, targets="all-linear", dropout=0.0):
    peft = pytest.importorskip("peft")
    torch.manual_seed(2)
    config = peft.LoraConfig(r=2, lora_alpha=2, target_modules=targets, lora_dropout=dropout, init_lora_weights=False)
    return peft.get_peft_model(model, config).train()


@levels
@pytest.mark.parametrize("kind", ["llama", "gemma2", "phi3", "qwen3", "mixtral", "gpt2"])
def test_gradients_are_stocks(kind, level):
    stock, fused, report = pair(kind, at(level), DEVICE)
    mask = torch.ones(3, 40, dtype=torch.long, device=DEVICE).tril(35)
    assert_same_step(stock, fused, **batch(3, 40, device=DEVICE), attention_mask=mask)
    assert report.activations == level


@pytest.mark.parametrize("level", ["lean", "layer"])
def test_on_the_kernels(triton_device, level):
    stock, fused, _ = pair("phi3", at(level), triton_device, num_hidden_layers=1)
    assert_same_step(stock, fused, **batch(device=triton_device))


@levels
@pytest.mark.parametrize("targets", ["all-linear", ["down_proj"], ["q_proj"]])
def test_lora_and_dropout(level, targets):
    stock, fused = (with_lora(tiny(attention_dropout=0.2).to(DEVICE), targets, 0.2) for _ in range(2))
    liger_dist.apply(stock, activations="keep")  # our masks are not PEFT's; `test_lora.py` checks their gradients
    liger_dist.apply(fused, activations=level, mlp_tile_tokens=32)
    assert_same_step(stock, fused, **batch(2, 40, device=DEVICE))


def test_tiles_with_dropout_repeat_their_own_masks():
    model = with_lora(tiny().double(), dropout=0.5)
    liger_dist.apply(model, at("mlp"))
    _, grads = step(model, **batch(2, 20))
    name, weight = next((name, p) for name, p in model.named_parameters() if "0.mlp.up_proj.lora_A" in name)
    direction, losses = torch.randn_like(weight), []
    for nudge in (1e-4, -2e-4):
        weight.data += nudge * direction
        losses.append(step(model, **batch(2, 20))[0].loss.item())
    assert (losses[0] - losses[1]) / 2e-4 == pytest.approx((grads[name] * direction).sum().item(), rel=1e-2)


@levels
@pytest.mark.parametrize("lora", [False, True])
def test_under_autocast_the_error_is_stocks(level, lora):
    stock, fused = (with_lora(tiny().to(DEVICE)) if lora else tiny().to(DEVICE) for _ in range(2))
    liger_dist.apply(fused, at(level))
    inputs = batch(4, 32, device=DEVICE)
    exact = torch.cat([grad.flatten() for grad in step(stock, **inputs)[1].values()])
    errors = []
    for model in (stock, fused):
        model.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(**inputs).loss
        loss.backward()
        errors.append(error(torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]), exact))
    assert errors[1] < 1.25 * errors[0]


@levels
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("by", ["transformers", "hand"])
def test_with_the_users_own_checkpointing(level, reentrant, by):
    stock, fused, _ = pair("llama", at(level), DEVICE)
    if by == "transformers":
        fused.gradient_checkpointing_enable({"use_reentrant": reentrant})
    else:
        for layer in fused.model.layers:
            layer.forward = lambda x, inner=layer.forward, **kw: checkpoint(
                partial(inner, **kw), x, use_reentrant=reentrant
            )
    assert_same_step(stock, fused, **batch(2, 40, device=DEVICE), use_cache=False)
    assert fused.model.layers[0].gradient_checkpointing == (by == "transformers")


@levels
def test_backward_twice_and_two_forwards_before_it(level):
    stock, fused, _ = pair("llama", at(level) | {"loss": False}, DEVICE)
    for model in (stock, fused):
        loss = sum(model(**batch(2, 40 + seed, seed, DEVICE)).loss for seed in range(2))
        loss.backward(retain_graph=True)
        loss.backward()
    for ours, theirs in zip(fused.parameters(), stock.parameters(), strict=True):
        assert error(ours.grad, theirs.grad) < 1e-5


@levels
def test_a_prefix_in_the_cache_is_never_dropped(level):
    stock, fused, _ = pair("llama", at(level))
    losses = []
    for model in (stock, fused):
        cache = model(batch(seed=1)["input_ids"], use_cache=True).past_key_values
        losses.append(model(**batch(), past_key_values=cache).loss)
    assert error(*losses) < 1e-5


def test_lean_still_notices_a_saved_tensor_changed_in_place():
    fused = pair()[1]
    loss = fused(**batch()).loss
    with torch.no_grad():
        fused.model.layers[0].self_attn.o_proj.weight.mul_(2)
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


def measure(level, layers, kind="llama", autocast=False, prepare=lambda model: model, inputs=None):
    """Bytes kept by the forward; and flops and attention calls of the whole step."""
    model = tiny(kind, hidden_size=256, intermediate_size=1024, num_hidden_layers=layers, attn_implementation="sdpa")
    model = prepare(model.to(DEVICE, torch.float32 if autocast else COUNTED))
    liger_dist.apply(model, {"mlp_tile_tokens": 48} | ({"activations": level} if level else {}))
    inputs = inputs or batch(2, 64, device=DEVICE) | {"use_cache": False}
    with Meter() as meter:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            loss = model(**inputs).loss
        kept = meter.live
        loss.backward()
    return torch.tensor([kept, meter.flops, meter.attentions], dtype=torch.float64)


def checkpointed(model):
    model.gradient_checkpointing_enable()
    return model


def per_layer(level, **options):
    return (measure(level, 3, **options) - measure(level, 1, **options)) / 2


@pytest.mark.parametrize(
    ("level", "widths", "repeated"),
    [("lean", 13, 0), ("mlp", 5, 8), ("layer", 2.3, 10.5), ("offload", 0.01 if GPU else 2.3, 10.5)],
)
def test_bytes_kept_and_work_repeated(level, widths, repeated):
    kept, flops, attentions = per_layer(level)
    assert kept <= widths * 128 * 256 * COUNTED.itemsize
    # In units of one width² GEMM: q and o are 1 each, k and v 0.25, and gate, up and down 4.
    assert flops == (3 * 14.5 + repeated) * 2 * 128 * 256**2
    assert attentions == 1


@pytest.mark.parametrize("inputs", [batch(), padded([11, 4])], ids=["rectangle", "padded"])
def test_a_layer_of_blocks_alone_needs_no_checkpoint(inputs, monkeypatch):
    stock, fused, _ = pair("qwen3", {"activations": "layer"})
    monkeypatch.delattr("liger_dist.memory.checkpoint.checkpoint")
    assert_same_step(stock, fused, **inputs)


@pytest.mark.parametrize("make", [partial(padded, [11, 4]), partial(packed, [3, 1, 7])], ids=["padded", "packed"])
@pytest.mark.parametrize("targets", [None, "all-linear", ["down_proj"], ["o_proj"], ["v_proj"]], ids=str)
@pytest.mark.parametrize("kind", ["qwen3", "phi3", "olmo2"])
def test_nor_does_transformers_checkpointing_within_documents(kind, targets, make, monkeypatch):
    targets = ["qkv_proj"] if kind == "phi3" and targets == ["v_proj"] else targets
    stock, fused = ((with_lora(it, targets) if targets else it).to(DEVICE) for it in (tiny(kind), tiny(kind)))
    liger_dist.apply(fused, loss=make.func is padded)  # the fused loss allows one backward, and unpadding needs it
    fused.gradient_checkpointing_enable()
    fused.disable_input_require_grads()
    monkeypatch.delattr("liger_dist.memory.checkpoint.checkpoint")
    for model in (stock, fused):
        loss = sum(model(**make(seed=seed, device=DEVICE)).loss for seed in range(2))
        for _ in range(1 if make.func is padded else 2):
            loss.backward(retain_graph=True)
    for ours, theirs in zip(fused.parameters(), stock.parameters(), strict=True):
        assert not theirs.requires_grad or error(ours.grad, theirs.grad) < 1e-5


@pytest.mark.parametrize("kind", ["llama", "qwen3", "olmo2"])
def test_which_still_keeps_one_width_a_layer_and_repeats_no_more_than_a_checkpoint(kind, monkeypatch):
    def measured():
        return per_layer(None, kind=kind, prepare=checkpointed, inputs=packed([50, 14, 64], 2, device=DEVICE))

    found, run = measured(), Recompute.run
    monkeypatch.setattr(Recompute, "run", lambda self, forward, hidden, _: run(self, forward, hidden, False))
    assert found[0] == 128 * 256 * COUNTED.itemsize and (found <= measured()).all()


def test_a_norm_after_the_mlp_does_not_repeat_the_down_gemm():
    flops = [per_layer(level, kind="olmo2")[1] for level in ("keep", "layer")]
    assert flops[1] - flops[0] == 2 * 128 * 256 * 256 * 10.5


def test_mlp_keeps_nothing_inside_the_experts():
    assert per_layer("mlp", kind="mixtral")[0] <= 6 * 128 * 256 * COUNTED.itemsize  # the router keeps its input


def test_layer_replaces_transformers_checkpointing():
    assert torch.equal(per_layer("layer", prepare=checkpointed), per_layer("layer"))


@pytest.mark.parametrize(("level", "saved"), [("lean", 6), ("mlp", 14)])
def test_adapters_keep_less_too(level, saved):
    kept = [per_layer(name, prepare=partial(with_lora))[0] for name in ("keep", level)]
    assert kept[0] - kept[1] >= saved * 128 * 256 * COUNTED.itemsize * 0.99


def test_lean_sees_through_autocasts_copies():
    kept = per_layer("lean", autocast=True)[0] - 2.5 * 256 * 256 * 2  # attention's weights, cast
    assert kept <= 15 * 128 * 256 * 2  # the two fp32 residuals count double


@pytest.mark.parametrize("level", [*LEVELS, "checkpointing"])
def test_a_forward_that_is_never_run_backward_frees_everything(level):
    if level in LEVELS:
        fused, inputs = pair("gemma2", at(level), DEVICE)[1], batch(2, 40, device=DEVICE)
    else:
        fused, inputs = checkpointed(pair("olmo2", device=DEVICE)[1]), padded([11, 4], device=DEVICE)
    step(fused, **inputs)
    gc.disable()
    try:
        with Meter() as meter:
            fused(**inputs)
        assert meter.live == 0
    finally:
        gc.enable()


def test_too_little_host_memory_is_said_beforehand(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(MemoryError, match=r"needs 1048576.0 GiB of host memory on each of this node's 2 ranks"):
        offload.check_host_memory(2**50, 0)
    offload.check_host_memory(2**50, 2**50)


class InstantOffloader:
    """Pages on the CPU, and copies that are done at once."""

    device, newest = torch.device("cpu"), staticmethod(lambda: None)

    def __init__(self):
        self.free = []

    def pages(self, size):
        return [torch.empty(offload._PAGE, dtype=torch.uint8) for _ in range(0, size, offload._PAGE)]

    def copy(self, pairs):
        for target, source in pairs:
            target.copy_(source)


@pytest.mark.parametrize("changed", [False, True])
def test_an_offloaded_tensor_comes_back_whole_or_raises_if_it_was_changed_on_its_way(changed, monkeypatch):
    monkeypatch.setattr(offload, "_PAGE", 1000)
    offloader, tensor = InstantOffloader(), torch.randn(5, 7, 30).transpose(0, 1)
    first, second = offload.SavedTensors(offloader), offload.SavedTensors(offloader)
    item = first.put(tensor)
    first.close()
    if changed:
        tensor.add_(1)
    second.close()
    assert item.tensor is None
    first.fetch()
    if changed:
        with pytest.raises(RuntimeError, match="in place"):
            first.take(item)
    else:
        assert torch.equal(first.take(item), tensor) and first.take(item).stride() == tensor.stride()


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma2", "mixtral", "phi"])
def test_a_model_whose_tensors_go_by_the_pages_equals_stock(kind, monkeypatch):
    monkeypatch.setattr(offload, "_PAGE", 1000)
    offloader = InstantOffloader()
    monkeypatch.setattr("liger_dist.fuse.layer.Recompute", lambda tile_tokens, _: Recompute(tile_tokens, offloader))
    stock, fused, _ = pair(kind, {"activations": "offload"}, num_hidden_layers=3)
    for seed in range(2):
        assert_same_step(stock, fused, **batch(seed=seed))
    assert offloader.free


@pytest.mark.gpu
def test_offload_reuses_its_pages_and_is_exact_at_size():
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 4, "num_attention_heads": 8}
    models = [tiny(**sizes, initializer_range=0.02).to("cuda", torch.bfloat16) for _ in range(2)]
    liger_dist.apply(models[0], activations="layer"), liger_dist.apply(models[1], activations="offload")
    pinned = []
    for seed in range(3):
        # Attention's backward sums in no fixed order, so two runs differ by bf16's rounding.
        assert_same_step(*models, 1e-2, **batch(5, 2000, seed, "cuda"))
        pinned.append(offloader_of(torch.device("cuda", 0)).pinned_bytes)
    assert 0 < pinned[0] == pinned[2]
