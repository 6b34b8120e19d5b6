"""One validated attention call, what routing sees of it, and what backends give back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn.core.block_mask import BlockMask
from anyattn.core.neighborhood import Neighborhood
from anyattn.core.packing import Packing

# A row whose LSE is below this was hidden by a huge finite bias, which swallows the log of its key count in float32.
# A backward must normalise such a row's weights again.
FAINT_LSE = -4096.0


class Call(NamedTuple):
    """The arguments of `attention`, checked and normalised. Every tensor is on one device, and may have any strides.

    Query `i` of a sequence has its diagonal at key `d = i + (0 if top_left else Sk - Sq)`, and sees the keys
    `d - left <= j <= d + right`; None is unbounded, and causal is `right == 0`.
    """

    q: Tensor  # [B, Sq, H, D], or [T, H, D] with `packing`
    k: Tensor  # [B, Sk, Hk, D], [Tk, Hk, D], or a cache
    v: Tensor  # as k, with head size Dv
    scale: float
    packing: Packing | None = None
    kv_packing: Packing | None = None  # set whenever `packing` is; alone, it is a cache under dense queries
    left: int | None = None
    right: int | None = None
    top_left: bool = False
    mask: Tensor | None = None  # bool, rank 4; each axis is 1 or that of [B, H, Sq, Sk]
    bias: Tensor | None = None  # any float type, shaped likewise
    block_mask: BlockMask | None = None
    neighborhood: Neighborhood | None = None  # q, k and v are then [B, tokens, H, D]
    alibi_slopes: Tensor | None = None  # [1 or sequences, H]
    softcap: float | None = None
    sinks: Tensor | None = None  # [H]
    dropout: float = 0.0
    noise: Tensor | None = None  # with dropout: see core.dropout
    deterministic: bool = False
    training: bool = False  # a backward may follow
    bias_grad: bool = False  # the bias needs its gradient
    return_lse: bool = False  # the caller sees the LSE, so with `training` its gradient may arrive
    stateless: bool = False  # the backward will not get this forward's `Attended.saved`
    # A `RangeMask`, or a tree once it is placed: contiguous int32 [B or 1, Sk or Tk, 1 or 2, 2]. A key is seen by the
    # queries from a start to its end, along the token axis.
    ranges: Tensor | None = None
    positions: Tensor | None = None  # int32 [Tk], of a placed tree: `left` and ALiBi follow these

    @property
    def lse_dtype(self) -> torch.dtype:
        return torch.float64 if self.q.dtype == torch.float64 else torch.float32

    @property
    def is_tree(self) -> bool:
        """Backends see a tree as a sequence for each root, with `ranges` and `positions`."""
        return self.positions is not None or (self.packing is not None and self.packing.layout == "groups")

    def traits(self) -> "Traits":
        q, k, v, packing, keys = self.q, self.k, self.v, self.packing, self.kv_packing
        q_shape, k_shape = q.shape, k.shape
        sizes = size_class(q_shape, k_shape, packing, keys)
        layout, sequences, q_length, k_length, square, whole_tiles, may_sync = sizes
        is_tree = self.is_tree
        return Traits(
            q.device,
            q.dtype,
            "packed" if is_tree else layout,
            q_shape[-2],
            k_shape[-2],
            q_shape[-1],
            v.shape[-1],
            sequences,
            q_length,
            k_length,
            square,
            whole_tiles,
            may_sync,
            self.left,
            self.right,
            self.top_left,
            self.scale > 0,
            self.mask is not None,
            self.bias is not None,
            self.block_mask is not None,
            self.neighborhood is not None,
            self.alibi_slopes is not None,
            self.softcap is not None,
            self.sinks is not None,
            self.dropout > 0,
            self.deterministic,
            self.training,
            self.bias_grad,
            self.training and self.return_lse,
            self.stateless,
            is_tree or self.ranges is not None,
            is_tree,
            self.bias is not None and (self.bias.shape[2] == 1 or self.bias.stride(2) == 0),
        )


def changed(call: Call, **fields: Any) -> Call:
    """`call._replace`, which torch 2.7 cannot trace."""
    values: list[Any] = [fields.get(name, value) for name, value in zip(Call._fields, call)]
    return Call(*values)


def size_class(q: Sequence[int], k: Sequence[int], packing: Packing | None, keys: Packing | None) -> tuple[Any, ...]:
    """All that `Traits` has of the packings and of the lengths in q's and k's shapes."""
    lengths = _ceiling(q[-3]), _ceiling(k[-3])
    if keys is None:
        return "dense", _ceiling(q[0]), *lengths, q[1] == k[1], q[1] % 128 == 0 and k[1] % 128 == 0, True
    return keys.layout, _ceiling(keys.count), *lengths, packing is keys, False, keys.is_lasting


def _ceiling(size: int) -> int:
    return size and 1 << (size - 1).bit_length()


class Traits(NamedTuple):
    """All that the choice of a backend may depend on, and so the key of a cached route.

    Sizes are rounded up to a power of two. A deterministic packed call must be routed without regard to them.
    """

    device: torch.device
    dtype: torch.dtype
    layout: str  # dense, packed, cache or paged
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    sequences: int
    q_length: int  # of the token axis: Sq, or T
    k_length: int
    square: bool  # each sequence is known to have as many keys as queries, so the alignments agree
    whole_tiles: bool  # a dense call's lengths are multiples of 128
    may_sync: bool  # false where a packing is traced or captured, and so would be read in every call
    left: int | None
    right: int | None
    top_left: bool
    positive_scale: bool
    mask: bool
    bias: bool
    block_mask: bool
    neighborhood: bool
    alibi_slopes: bool
    softcap: bool
    sinks: bool
    dropout: bool
    deterministic: bool
    training: bool
    bias_grad: bool
    lse_grad: bool
    stateless: bool
    ranges: bool
    tree: bool
    key_bias: bool  # the bias is the same for every query

    def without_sizes(self) -> "Traits":
        """What stays the same from batch to batch."""
        return self._replace(sequences=0, q_length=0, k_length=0, whole_tiles=False)

    @property
    def operation(self) -> str:
        return "neighborhood" if self.neighborhood else "attention"

    @property
    def causal(self) -> bool:
        return self.right == 0

    @property
    def window(self) -> bool:
        """Whether the band is anything but causal or unbounded."""
        return self.left is not None or bool(self.right)


class Attended(NamedTuple):
    out: Tensor  # q.shape[:-1] + [Dv], in q's dtype; any strides
    lse: Tensor  # q.shape[:-1], natural log, in `Call.lse_dtype`; any strides
    # What else this backend's backward can use; never `out` or `lse` themselves. A list must hold tensors, which
    # checkpointing and offloading can then free.
    saved: Any = None


class Gradients(NamedTuple):
    """Each has its input's shape and dtype."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None = None  # when `Call.bias_grad`
    sinks: Tensor | None = None  # when the call has sinks


def output_layout(q: Tensor, head_size: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape and strides of a result like `q` but for its head size; heads-major if `q` is, as torch's are."""
    if q.dim() == 3:
        length, heads, _ = q.shape
        return (length, heads, head_size), (heads * head_size, head_size, 1)
    (batch, length, heads, _), strides = q.shape, q.stride()
    plane = max(length, 1) * head_size
    inner = (head_size, plane, 1) if strides[2] > strides[1] else (heads * head_size, head_size, 1)
    return (batch, length, heads, head_size), (heads * plane, *inner)


def lse_layout(q: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Likewise for `q.shape[:-1]`, with tokens innermost in memory, which is how kernels read it."""
    shape = q.shape[:-1]
    length = shape[-2]
    return shape, (1, length) if len(shape) == 2 else (length * shape[2], 1, length)


def empty_output(q: Tensor, head_size: int) -> Tensor:
    return q.new_empty_strided(*output_layout(q, head_size))


def empty_lse(q: Tensor, dtype: torch.dtype) -> Tensor:
    return q.new_empty_strided(*lse_layout(q), dtype=dtype)


def output_dots(out: Tensor, grad_out: Tensor, dtype: torch.dtype) -> Tensor:
    """`(out * grad_out).sum(-1)`. The gradient of a token that sees no key, even NaN, counts for nothing."""
    return torch.where(out.any(-1), (out.to(dtype) * grad_out).sum(-1), 0)


def sink_gradient(sinks: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    """delta: `(out * grad_out).sum(-1) - grad_lse`, shaped like `lse`."""
    weights = (sinks - lse.clamp(min=torch.finfo(lse.dtype).min)).exp()
    return -(weights * delta).flatten(0, -2).sum(0).to(sinks.dtype)
