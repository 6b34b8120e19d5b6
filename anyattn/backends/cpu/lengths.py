"""Packed batches that can be taken a whole sequence at a time, with no piece cut from any."""

from anyattn.core.call import Call

LONGEST = 512


def plain_lengths(call: Call) -> list[int]:
    """The lengths above 0, if the call is self-attention over short sequences with no option but causal."""
    packing = call.packing
    if packing is None or packing is not call.kv_packing or packing.groups is not None or call.left is not None:
        return []
    # Which path serves a sequence would depend on its neighbours.
    if call.right or call.softcap or call.alibi_slopes is not None or call.deterministic:
        return []
    lengths = packing.cached("filled_lengths", lambda: [length for length in packing.lengths.tolist() if length])
    return lengths if packing.max_length <= LONGEST and sum(lengths) == call.q.shape[0] == call.k.shape[0] else []
