"""Launch settings that the rare kernels share."""

from liger_dist_kernels.runtime import next_power_of_2


def whole_row(width: int) -> dict[str, int]:
    """For a program that holds one row in registers."""
    block = next_power_of_2(width)
    return {"BLOCK": block, "num_warps": min(max(block // 512, 1), 16 if block <= 16384 else 32)}


def along_row(width: int) -> dict[str, int]:
    """For a program that walks along one row."""
    return whole_row(min(width, 8192))
