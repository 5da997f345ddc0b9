"""LoRA of rank 16 on every Linear but the head, with fp32 adapters under autocast.

The floor is the frozen model alone, with a gradient carried back to its input.

python -m benchmarks.lora [--quick] [part of a name ...]
"""

from functools import partial

from benchmarks.works import Work, main, run_works

FLOOR, DROPOUT, QLORA = "lean + floor", "lean + dropout", "lean + 4-bit"

WORKS = [
    Work(
        "Llama 3.2 1B",
        *(4, 2048),
        (FLOOR, "lean", DROPOUT, "default + GC", "lean + padded", "Liger", "Liger + GC", "compile"),
        (("lean", FLOOR, 1 / 1.10, "7.5 GiB"), ("lean", "compile", 1.0, None), (DROPOUT, "lean", 1 / 1.10, None)),
        kind="LoRA",
    ),
    Work("Qwen3 4B", 4, 2048, (FLOOR, "lean"), (("lean", FLOOR, 1 / 1.08, None),), repeats=5, kind="LoRA"),
    Work(
        "Llama 3 8B",
        *(4, 2048),
        (FLOOR, "lean", QLORA, "Liger + GC"),
        (("lean", FLOOR, 1 / 1.15, None), (QLORA, "lean", 1 / 1.10, None)),
        repeats=3,
        kind="LoRA",
    ),
]
run = partial(run_works, WORKS)

if __name__ == "__main__":
    main(WORKS)
