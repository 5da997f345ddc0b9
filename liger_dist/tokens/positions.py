"""Where the documents of a packed row begin, by its `position_ids`."""

import threading
from collections.abc import Callable
from functools import cache, wraps
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_dist._internals.transformers import PACKED_ROWS


def starts(positions: Tensor) -> Tensor:
    """(rows, length): at a row's first token, and wherever its positions start again. They may skip, or be scaled.

    A document of one token repeats the lowest position, which counts unless other positions repeat too.
    """
    steps, lowest = positions.diff(), positions[:, 1:] == positions.amin(-1, keepdim=True)
    scaled = ((steps == 0) & ~lowest).any(-1, keepdim=True)
    return F.pad((steps < 0) | ((steps == 0) & lowest & ~scaled), (1, 0), value=True)


class _Thread(threading.local):
    by_starts = False


_thread, _compiled = _Thread(), SimpleNamespace(by_starts=False)  # the compiler traces no thread's own state


def cutting_at_starts(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For a call whose cache we have taken away: with none, transformers cuts a row wherever its positions jump."""
    state = _compiled if torch.compiler.is_compiling() else _thread
    before, state.by_starts = state.by_starts, True
    try:
        return forward(*args, **kwargs)
    finally:
        state.by_starts = before


@cache
def watch_packed_rows() -> None:
    """Outside `cutting_at_starts`, transformers' function does as before."""
    from transformers import masking_utils

    if not PACKED_ROWS:
        return
    find = PACKED_ROWS.value

    @wraps(find)
    def find_documents(position_ids: Tensor) -> Tensor | None:
        compiling = torch.compiler.is_compiling()
        if not (_compiled if compiling else _thread).by_starts:
            return find(position_ids)
        documents = starts(position_ids).cumsum(-1) - 1
        return documents if compiling or documents[:, -1].any() else None

    masking_utils.find_packed_sequence_indices = find_documents
