"""Padded and packed rows, windows and sinks. "varlen" is a padding-free batch and variable-length attention.

python -m benchmarks.uneven [part of a name ...]
"""

from functools import partial

from benchmarks.works import Work, main, run_works

OFF, DENSE = "lean + no attention + no unpad", "lean + no attention"
PADDED, PACKED, ONES = "lean + padded", "lean + packed", " + mask of ones"
_UNEVEN = (PADDED, PACKED, "Liger + varlen + padded", "Liger + varlen + packed")

WORKS = [
    Work(
        "Llama 3.2 1B",
        *(4, 2048),
        ("lean", OFF, "lean" + ONES, OFF + ONES, *_UNEVEN),
        (
            (PADDED, "lean", 0.92, "8.5 GiB"),
            (PACKED, "lean", 1.0, "15 GiB"),
            ("lean", OFF, 0.99, 1.01),
            ("lean" + ONES, OFF + ONES, 0.99, 1.01),
        ),
        repeats=15,
    ),
    Work("Gemma 3 1B", 2, 4096, ("lean", DENSE), (("lean", DENSE, 1.35, None),)),
    Work("gpt-oss 20B, 4 layers", 2, 2048, ("lean", DENSE), (("lean", DENSE, 1.7, None),)),
    Work("Gemma 2 2B, 8 layers", 4, 2048, (PADDED, "lean + no unpad + padded"), ()),
    Work("Qwen3 0.6B", 4, 2048, ("lean", PADDED, PACKED, "Liger + varlen + padded"), ()),
]
run = partial(run_works, WORKS)

if __name__ == "__main__":
    main(WORKS)
