"""`"fp8": true` beside our own bf16, and beside torchao's float8 under torch.compile, at 4 × 2048.

python -m benchmarks.fp8 [--quick] [part of a name ...]
"""

from functools import partial

from benchmarks.works import Work, main, run_works

BF16, FP8, PEER = "lean + from_pretrained", "lean + from_pretrained + fp8", "compile + from_pretrained + torchao"

WORKS = [
    *(
        Work(model, 4, 2048, (BF16, FP8), ((FP8, BF16, least, 1.0),), repeats=5, kind="LoRA")
        for model, least in (("Llama 3 8B", 1.35), ("Qwen3 4B", 1.22))
    ),
    *(
        Work(model, 4, 2048, (BF16, FP8, PEER), ((FP8, PEER, least, None), (FP8, BF16, 1.0, 1.0)))
        for model, least in (("Llama 3 8B, 8 layers", 1.05), ("Llama 3.2 1B", 1.12))
    ),
]
run = partial(run_works, WORKS)

if __name__ == "__main__":
    main(WORKS)
