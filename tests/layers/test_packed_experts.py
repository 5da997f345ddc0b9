"""Experts in 4 bits give the gradients of their dequantised weights."""

import copy
import io

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import liger_dist
from liger_dist.ops import _packed
from liger_dist.ops._packed import Packed
from tests.commands.train import stores
from tests.compare import assert_close, error
from tests.conftest import GPU
from tests.graphs import support as graphs
from tests.layers.test_experts import ADAPTED
from tests.support import Shapes, assert_same_step, batch, noted, padded, step, tiny, with_lora
from tests.tokens.test_padding import KINDS

functional = pytest.importorskip("bitsandbytes.functional")
DEVICE = "cuda" if GPU else "cpu"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """By format: the folder, and the values of the experts that are stored quantised."""
    found = {}
    for name, kind in {"nf4": "mixtral", "mxfp4": "gpt_oss", "stored": "mixtral", "transposed": "gpt_oss"}.items():
        folder, settings = tmp_path_factory.mktemp(name), KINDS[kind] | {"intermediate_size": 32}
        tiny(kind, **settings | {"num_local_experts": 5}).save_pretrained(folder)
        found[name] = folder, stores.in_mxfp4(folder) if name == "mxfp4" else {}
    stores.by_bitsandbytes(found["stored"][0])
    return found


def in_nf4(stack):
    return functional.dequantize_4bit(*functional.quantize_4bit(stack, quant_type="nf4", compress_statistics=True))


def loaded(folders, name, device=DEVICE, dtype=torch.float32):
    """A model whose experts have been dequantised by somebody else, and the one that has them in 4 bits."""
    folder, values = folders[name]
    stock, packed = (liger_dist.load_in_4bit(folder, dtype=dtype, device_map=device) for _ in range(2))
    whole = values or AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map=device).state_dict()
    stacks = [key for key, it in packed.named_parameters() if isinstance(it, Packed) and not it.requires_grad]
    assert len(stacks) == 4
    for key in stacks:
        path, _, own = key.rpartition(".")
        weight = whole[key].to(device, dtype) if values else in_nf4(whole[key])
        setattr(stock.get_submodule(path), own, torch.nn.Parameter(weight))
    return stock, packed


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(1, 8, 8), (5, 72, 104)])
def test_nf4_is_bitsandbytes_own(shape, dtype, device, monkeypatch):
    monkeypatch.setattr(_packed, "_QUANTISED_AT_ONCE", 4096)
    monkeypatch.setattr(_packed, "BUFFER_BYTES", 2**15)
    stack = torch.randn(shape, device=device).to(dtype)
    packed = Packed.in_nf4(stack)
    data, state = functional.quantize_4bit(stack, quant_type="nf4", compress_statistics=True)
    assert torch.equal(packed.codes.data, data.flatten()) and torch.equal(packed.codes.scales, state.absmax)
    torch.testing.assert_close(packed.dequantised(), in_nf4(stack), atol=0, rtol=torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_mxfp4_is_transformers_own(dtype, device, monkeypatch):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    monkeypatch.setattr(_packed, "BUFFER_BYTES", 2**14)
    blocks = torch.randint(256, (3, 37, 3, 16), dtype=torch.uint8, device=device)
    scales = torch.randint(20, 240, blocks.shape[:3], dtype=torch.uint8, device=device)
    right = convert_moe_packed_tensors(blocks, scales, dtype=dtype)
    assert torch.equal(Packed.of_mxfp4(blocks, scales, dtype).dequantised(), right)


@pytest.mark.parametrize(
    ("name", "level"),
    [
        *(("nf4", level) for level in ("lean", "mlp", "layer", "offload", "fit", "checkpointing")),
        *((name, "checkpointing") for name in ("mxfp4", "stored", "transposed")),
    ],
)
def test_gradients_are_those_of_the_dequantised_weights(folders, name, level, monkeypatch):
    monkeypatch.setattr(_packed, "BUFFER_BYTES", 2 * 32 * 64 * 4)  # two experts of gate and up
    stock, fused = (with_lora(it, **ADAPTED) for it in loaded(folders, name))
    report = liger_dist.apply(fused, {"strict": True} | ({} if level == "checkpointing" else {"activations": level}))
    fused.gradient_checkpointing_enable() if level == "checkpointing" else None
    assert_same_step(stock, fused, 2e-5, **padded([11, 4], device=DEVICE))
    assert "with fused norms and experts" in str(report) and not noted(report, "has no effect")

    class Stacks(Shapes):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            assert type(result) is not torch.Tensor or result.shape not in ((5, 64, 32), (5, 32, 64), (5, 32, 32))
            return result

    with Stacks():
        fused(**padded([11, 4], device=DEVICE)).loss.backward()


@pytest.mark.parametrize("name", ["nf4", "mxfp4"])
def test_stocks_own_code_runs_on_them(folders, name):
    stock, packed = (with_lora(it, **ADAPTED) for it in loaded(folders, name))
    assert_same_step(stock, packed, **batch(device=DEVICE))
    prompt = {"input_ids": batch(device=DEVICE)["input_ids"], "max_new_tokens": 2, "do_sample": False}
    liger_dist.apply(packed)
    stock.config.output_router_logits = packed.config.output_router_logits = False
    assert torch.equal(stock.generate(**prompt), packed.generate(**prompt))
    assert sum(isinstance(it, Packed) for it in packed.parameters()) == 4


@pytest.mark.parametrize("name", ["nf4", "mxfp4"])
def test_as_peft_prepares_them_under_autocast(folders, name, triton_device, monkeypatch):
    """That widens every weight to fp32."""
    monkeypatch.setattr(_packed, "BUFFER_BYTES", 2 * 32 * 64 * 2)
    stock, fused = map(peft.prepare_model_for_kbit_training, loaded(folders, name, dtype=torch.bfloat16))
    stock, fused = (with_lora(it, **ADAPTED) for it in (stock, fused))
    for model in (stock, fused):
        liger_dist.apply(model, strict=True)
    with torch.autocast(DEVICE, torch.bfloat16):
        right, found = (step(model, **batch(device=DEVICE))[1] for model in (stock, fused))
    assert max(error(found[key], it) for key, it in right.items()) < 1e-2
    assert sum(isinstance(it, Packed) for it in fused.parameters()) == 4


def test_no_graph_holds_their_buffer(folders, monkeypatch):
    counts = graphs.replay_everything(monkeypatch.setattr)
    model = with_lora(loaded(folders, "nf4", dtype=torch.bfloat16 if GPU else torch.float32)[1], **ADAPTED)
    model.config.output_router_logits = False
    report = liger_dist.apply(model, strict=True)
    for seed in range(4):
        step(model, **padded([11, 4], seed=seed, device=DEVICE))
    assert not counts.captures and noted(report, "CUDA graph", "experts are in 4 bits"), report.notes


def test_they_stay_in_4_bits_when_they_are_moved_copied_or_pickled():
    module = torch.nn.ParameterList([torch.nn.Parameter(Packed.in_nf4(torch.randn(2, 8, 16)), requires_grad=False)])
    right, file = module[0].dequantised(), io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    module.load_state_dict({"0": right})
    for other in (copy.deepcopy(module).to(DEVICE), torch.load(file, weights_only=False), module.double()):
        assert isinstance(other[0], Packed) and isinstance(other[0], torch.nn.Parameter)
        assert other[0].codes.data.device == other[0].device
        assert_close(other[0].mT.mT.cpu().float() + 0, right)


def test_nothing_changes_them_in_silence(folders, tmp_path):
    model = loaded(folders, "mxfp4")[1]
    with pytest.raises(ValueError, match="not serializable"):
        model.save_pretrained(tmp_path)
    stack = model.model.layers[0].mlp.experts.down_proj
    adapted = with_lora(model, **ADAPTED)
    before = peft.get_peft_model_state_dict(adapted).keys()
    writes = lambda: stack.data.add_(1), lambda: setattr(stack, "data", stack + 1)
    for change in (adapted.merge_and_unload, adapted.merge_adapter, *writes):
        with pytest.raises(RuntimeError, match="load the model at full size"):
            change()
    assert peft.get_peft_model_state_dict(adapted).keys() == before


def test_another_format_is_refused(tmp_path):
    tiny().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="stored in fp8"):
        liger_dist.load_in_4bit(stores.rewrite(tmp_path, quantization_config={"quant_method": "fp8"}))
