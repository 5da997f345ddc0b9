"""Resolve a mask of any pattern in which each token sees one range of keys: an encoder's, or one with images in it."""

import numpy as np
from numpy.typing import NDArray

from liger_dist.ops._documents import Documents, KeyRanges, whole_rows
from liger_dist.report import Declined
from liger_dist.tokens.masks import Mask

Flags = NDArray[np.bool_]  # (rows, length), on the host
_OTHER = "the mask is more than causal, windows, documents and blocks"


def resolve_by_ranges(mask: Mask, real: Flags, blind: Flags) -> None:
    """For the `real` tokens, and the `blind` positions that are kept beside them. It waits for the device once more."""
    if mask.backend == "flash":
        raise Declined(_OTHER)
    kept, tokens, offsets = np.flatnonzero(real | blind), np.flatnonzero(real), np.arange(len(real))[:, None]
    firsts, ends, counts = mask.key_ranges().cpu().numpy()
    if (ends - firsts != counts).any():
        raise Declined(_OTHER)
    # The numbers, among the real tokens, of the first that each kept position sees, and of the one after the last.
    firsts, ends = (np.searchsorted(tokens, (it + offsets * real.shape[1]).ravel()[kept]) for it in (firsts, ends))
    alone, own = blind.ravel()[kept], np.arange(len(kept))
    if (ends > firsts)[alone].any():
        raise Declined("a label counts that is predicted from padding", "set the labels of padding to -100")
    places = np.append(np.flatnonzero(~alone), 0)
    firsts, ends = np.where(alone, own, places[firsts]), np.where(alone, own, places[ends - 1]) + 1
    if (firsts > own).any() or (ends <= own).any() or (np.diff(firsts) < 0).any() or (np.diff(ends) < 0).any():
        raise Declined(_OTHER)
    apart = (firsts[1:] == own[1:]) & (ends[:-1] == own[1:])
    mask.documents = documents = Documents.of([0, *(np.flatnonzero(apart) + 1).tolist(), len(kept)], mask.device)
    mask.causal, mask.window = bool((ends == own + 1).all()), int((own - firsts).max()) + 1
    usual = documents.ranges(mask.causal, mask.window)
    if (usual.firsts != firsts).any() or (usual.ends != ends).any():
        mask.ranges = KeyRanges(firsts, ends, mask.device)


def resolve_with_padding(mask: Mask, real: Flags) -> None:
    """For padding that stays: as in stock, it sees the real tokens of its row, and nothing sees it.

    The mask stays dense unless it is SDPA's causal one, and each row has its padding after its tokens.
    """
    is_usual = mask.backend == "sdpa" and mask.is_causal and not mask.cuts_rows and mask.padding is not None
    if is_usual and real[:, 0].all() and not (real[:, 1:] > real[:, :-1]).any():
        mask.documents = whole_rows(*real.shape, mask.device)
        firsts = mask.documents.ranges(True, None).firsts
        mask.ranges = KeyRanges(firsts, firsts + real.cumsum(1).ravel(), mask.device)
