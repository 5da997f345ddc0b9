"""A whole training step on full rectangles, in bf16 and with SDPA.

python -m benchmarks.step [--quick] [part of a name ...]
"""

from functools import partial

from benchmarks.works import Work, main, run_works
from liger_dist.config import LEVELS

LIGER_GC, LIGER_ALL = "Liger + GC", "Liger + tiled MLP + GC + offload"
LOADED = "lean + from_pretrained"
FAMILIES = ("Gemma 3 1B", "Phi-3 mini, 8 layers", "OLMo 2 7B, 6 layers", "Granite 3 2B, 16 layers")
_AHEAD = ("Liger", "lean"), (("lean", "Liger", 1.10, 1.0),)

WORKS = [
    Work(
        "Llama 3.2 1B",
        *(4, 2048),
        (
            "stock",
            "Liger",
            LIGER_GC,
            "compile",
            *LEVELS,
            LOADED,
            "lean + compile",
            "fit 14GiB",
        ),
        (
            ("lean", "Liger", 1.10, 0.78),
            ("mlp", "Liger", 0.98, 0.40),
            (LOADED, "compile", 1.07, 0.6),
            (LOADED, "lean", 0.98, 1.02),
        ),
    ),
    Work(
        "Qwen3 0.6B",
        *(4, 2048),
        ("Liger", "compile", LOADED, "mlp", "layer + from_pretrained"),
        (
            (LOADED, "Liger", 1.9, None),
            (LOADED, "compile", 1.05, None),
            ("layer + from_pretrained", LOADED, 1 / 1.35, None),
        ),
    ),
    Work("Llama 3 8B", 4, 2048, (LIGER_GC, "fit", "mlp"), (("fit", LIGER_GC, 1.20, None),), repeats=3),
    Work(
        "Llama 3.2 1B",
        *(1, 32768),
        (LIGER_GC, LIGER_ALL, "layer", "offload"),
        (("layer", LIGER_GC, 1.13, None), ("offload", LIGER_ALL, 1.25, 1.0)),
        repeats=3,
    ),
    *(Work(model, 4, 2048, *_AHEAD) for model in FAMILIES),
    Work("Llama 3.2 1B", 4, 2048, *_AHEAD, kind="fp32 weights"),
]
run = partial(run_works, WORKS)

if __name__ == "__main__":
    main(WORKS)
