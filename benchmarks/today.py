"""The models that people tune today: hybrids, shared keys, latent attention, rewards and images, padded and with LoRA.

Liger's figures for Qwen3.5 count only with flash-linear-attention installed.

python -m benchmarks.today [part of a name ...]
"""

from functools import partial

from benchmarks.works import Work, main, run_works

FULL, PADDED = "default + from_pretrained", "default + from_pretrained + padded"
OURS, LIGER = f"{PADDED} + GC", "Liger + from_pretrained + padded + GC"
_AS_FAST_WHEN_PADDED = (FULL, PADDED), ((PADDED, FULL, 0.9, None),)

WORKS = [
    Work(
        "Qwen3.5 2B",
        *(4, 2048),
        (FULL, OURS, "Liger", LIGER),
        ((OURS, LIGER, 7.0, 1.0), (FULL, "Liger", 2.2, None)),
        repeats=5,
        kind="LoRA",
    ),
    Work("Gemma 4 E2B", 4, 2048, (FULL, OURS, LIGER), ((OURS, LIGER, 7.0, 1.0),), repeats=5, kind="LoRA"),
    Work("Ministral 3 3B", 4, 2048, *_AS_FAST_WHEN_PADDED, kind="LoRA"),
    Work("A Llama of Ministral 3 3B's sizes", 4, 2048, (FULL,), (), kind="LoRA"),  # which may be 5% faster
    Work("GLM-4.7-Flash, 4 layers", 4, 2048, *_AS_FAST_WHEN_PADDED),
    Work("Nemotron-H, 6 layers", 4, 2048, *_AS_FAST_WHEN_PADDED),
    Work("A 1B reward model", 4, 2048, *_AS_FAST_WHEN_PADDED, kind="LoRA"),
    Work("Qwen3-VL 2B", 4, 2048, (OURS, LIGER), ((OURS, LIGER, 3.0, None),), repeats=5, kind="LoRA"),
]
run = partial(run_works, WORKS)

if __name__ == "__main__":
    main(WORKS)
