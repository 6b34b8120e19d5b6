"""Torch's fused CPU operator on whole sequences or strips of them, and batched products where those do better."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from anyattn.backends.base import FEATURES, LAYOUTS, Backend
from anyattn.backends.common.fused import FusedBackend
from anyattn.backends.common.pieces import SHORT, TRIANGLE, shown_share, uncut, with_padding_as_mask
from anyattn.backends.cpu import cut, products, short, tiles, whole
from anyattn.backends.cpu.thresholds import thresholds
from anyattn.backends.reference import backend as reference
from anyattn.core.call import Attended, Call, Gradients, Traits
from anyattn.core.offsets import differences
from anyattn.core.packing import Packing

_SIZEABLE = 2**15  # scores in a batch row, below which our own host time outweighs any gain
_SPARSE = 0.75  # the share of scores below which skipping the rest repays cutting a call into pieces
_CAUSAL_LENGTHS = range(384, 1024)  # where strips beat the operator's own causal blocks of 512 keys
_TINY_KEYS = 2**13  # elements of k in one head of a batch row
_MANY_HEADS = 16  # over the batch, for each thread
_PIECE_WORK = 2**17  # a piece's host time in `cut.work`, for one query
_MOST_JOINED = 2**25  # bytes of q or k; joining whole sequences' results holds them twice
_MOST_ALIKE = 12  # sequences for each length; with more, pieces that gather them take fewer calls


class Cpu(FusedBackend):
    name = "cpu"
    priority = 50
    kernel = SDPBackend.FLASH_ATTENTION
    operations = ("attention", "neighborhood")
    capabilities = LAYOUTS + FEATURES
    dtypes = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

    def constraints(self, traits: Traits) -> Iterator[str]:
        yield from super().constraints(traits)
        if traits.dropout and traits.layout != "packed":
            yield "supports dropout only in packed calls"

    def beats_torch(self, call: Call) -> bool:
        """Torch's float16 products are slow, and it skips neither masked keys nor much of a short causal square."""
        if _has_tiny_bfloat16_products(call):
            return True
        _, rows, heads, _ = call.q.shape
        if heads * rows * call.k.shape[1] < _SIZEABLE or heads < torch.get_num_threads():
            return False
        if call.q.dtype == torch.float16:
            return rows >= 16  # fewer do not repay widening the keys
        # A mask or a bias keeps only other dtypes from oneDNN's products.
        if cut.suits_onednn(call._replace(mask=None, bias=None) if call.q.dtype == torch.float32 else call):
            return True
        if cut.backend.working_dtype(call) != call.q.dtype:
            return False
        if (call := with_padding_as_mask(call)).mask is not None:
            return shown_share(call) < _SPARSE
        strips = call.right == 0 and rows in _CAUSAL_LENGTHS and cut.repays_strips(call, rows)
        return strips and call.q.dtype != torch.bfloat16 and call.bias is None

    def specialized(self, call: Call) -> Backend:
        if (call.softcap or 0) > products.LARGEST_CAP:
            return reference
        general = reference if call.dropout else cut.backend  # neither the operator nor the tiles have dropout
        if call.ranges is not None:
            return general
        if (keys := call.kv_packing) is None:
            return _dense(call) or general
        # Which path serves a deterministic sequence must not depend on its neighbours.
        if call.deterministic or call.left is not None or call.alibi_slopes is not None:
            return general
        return (_cached(call, keys) if call.packing is None else _packed(call, call.packing, keys, general)) or general

    def forward(self, call: Call) -> Attended:
        return self.specialized(call).forward(call)

    def backward(self, call: Call, attended: Attended, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
        return self.specialized(call).backward(call, attended, grad_out, grad_lse)


def _has_tiny_bfloat16_products(call: Call) -> bool:
    """The operator's backward makes a call to oneDNN for each, which takes longer than widening them all."""
    (batch, rows, heads, size), keys = call.q.shape, call.k.shape[1]
    many = batch * heads >= _MANY_HEADS * torch.get_num_threads()
    return call.q.dtype == torch.bfloat16 and call.training and many and rows <= SHORT and keys * size <= _TINY_KEYS


def _dense(call: Call) -> Backend | None:
    rows, keys = call.q.shape[1], call.k.shape[1]
    if call.softcap is not None or call.bias_grad:  # the operator has neither
        others = call.left, call.mask, call.block_mask, call.alibi_slopes
        plain = all(x is None for x in others) and (call.right is None or (call.right == 0 and rows == keys))
        if plain and short.takes(call, max(rows, keys), keys):
            return short.Short(call, short.batch_parts(call), cut.backend)
        return None
    if (piece := uncut(call, cut.backend.operator(call))) is None or cut.suits_onednn(call):
        return None
    if not piece.causal and _gains_from_folding(call, rows, keys):
        return None
    if piece.mask is not None and piece.mask.amax(3).amin() == -math.inf:
        return None
    return whole.Dense(call, cut.backend.working_dtype(call), piece.causal, piece.mask)


def _cached(call: Call, cache: Packing) -> Backend | None:
    sees_all = call.right is None or (call.q.shape[1] == 1 and not call.top_left)
    if not sees_all or call.softcap is not None or cache.block_table is not None or cache.starts is None:
        return None
    lengths = list(differences(cache.host_offsets))
    rows, keys = call.q.shape[1], max(lengths)
    if min(lengths) == 0 or keys > TRIANGLE or any(cache.starts.tolist()) or _gains_from_folding(call, rows, keys):
        return None
    masked = keys * len(lengths) - sum(lengths)
    small = cut.work(call, rows * masked) < _PIECE_WORK * len(lengths) ** 2
    return whole.Cached(call, lengths, cut.backend) if small else None


def _gains_from_folding(call: Call, rows: int, keys: int) -> bool:
    """Whether grouped heads run faster as rows of their key head."""
    if keys <= SHORT or call.q.shape[-2] == call.k.shape[-2] or cut.is_narrow(call):
        return False
    return cut.work(call, rows * keys) >= thresholds().folding_work


def _packed(call: Call, packing: Packing, kv_packing: Packing, general: Backend) -> Backend | None:
    if call.right or kv_packing.starts is not None:
        return None
    pairs = [pair for pair in zip(differences(packing.host_offsets), differences(kv_packing.host_offsets)) if any(pair)]
    lengths, kv_lengths = [rows for rows, _ in pairs], [keys for _, keys in pairs]
    square, unfused = lengths == kv_lengths, call.softcap is not None or call.dropout > 0
    if not pairs or not all(map(all, pairs)) or not (square or call.right is None or call.top_left):
        return None
    other = general if unfused or _gains_from_pieces(call, pairs) else whole.Packed(call, lengths, kv_lengths)
    if not square or not sum(lengths) == call.q.shape[0] == call.k.shape[0]:
        return other
    takes = short.takes(call, max(lengths), sum(length * length for length in lengths) / sum(lengths))
    return short.Short(call, lengths, other) if takes and (unfused or short.beats_operator(call, lengths)) else other


def _gains_from_pieces(call: Call, pairs: list[tuple[int, int]]) -> bool:
    """`pairs` are each sequence's numbers of queries and keys."""
    if len(pairs) > _MOST_ALIKE * len(set(pairs)) or max(call.q.nbytes, call.k.nbytes) > _MOST_JOINED:
        return True
    (rows, keys), group = max(pairs, key=math.prod), call.q.shape[1] // call.k.shape[1]
    if call.right is None:
        onednn = call.q.dtype != torch.float64 and tiles.onednn_pays(group * rows, keys, call.q.shape[2], False)
        return onednn or (rows < keys and _gains_from_folding(call, rows, keys))
    scores = sum(rows * min(rows, keys) for rows, keys in pairs if rows > SHORT)
    least = cut.shared(thresholds().cutting_work) * len(pairs)
    return cut.work(call, scores) >= least and cut.repays_strips(call, rows)


backend = Cpu()
