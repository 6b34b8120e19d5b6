"""`xformers.ops.fmha.attn_bias`: the causal, local and block-diagonal biases, as `attention`'s options."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anyattn.core.integers import as_int
from anyattn.core.packing import Packing


class AttentionBias:
    """Which keys each query sees, without a tensor that says so."""

    _causal: bool | str = False

    def to(self, device: Any) -> Any:
        """The bias itself, since it follows the queries to their device."""
        return self

    def materialize(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = "cpu") -> Tensor:
        """The bias as a tensor `[..., Sq, Sk]` of 0 and `-inf`."""
        left, right = self._window() or (None, 0 if self._causal else None)
        bias = torch.full(tuple(shape), -math.inf, dtype=dtype, device=device)
        for queries, keys in self._blocks(*shape[-2:]):
            block = bias[..., slice(*queries), slice(*keys)]
            diagonal = 0 if self._causal == "top_left" else block.shape[-1] - block.shape[-2]
            visible = torch.ones(block.shape[-2:], dtype=torch.bool, device=device)
            visible = visible if left is None else visible.triu(diagonal - left)
            block.masked_fill_(visible if right is None else visible.tril(diagonal + right), 0)
        return bias

    def _window(self) -> tuple[int, int] | None:
        size = getattr(self, "_window_size", None)
        return None if size is None else (as_int("window_size", size, 1) - 1, 0)

    def _blocks(self, queries: int, keys: int) -> Iterable[tuple[tuple[int, int], tuple[int, int]]]:
        return [((0, queries), (0, keys))]

    def _options(self, device: torch.device) -> dict[str, Any]:
        if not self._causal and self._window() is None and not isinstance(self, BlockDiagonalMask):
            raise TypeError(f"{type(self).__name__} is not a bias that the shim knows; pass its materialized tensor")
        return {"causal": self._causal, "window": self._window()}


class LowerTriangularMask(AttentionBias):
    """Query `i` sees the keys `j <= i`."""

    _causal = "top_left"

    def __init__(self, device: Any = None) -> None:
        pass

    def add_bias(self, bias: Tensor) -> "LowerTriangularMaskWithTensorBias":
        """With a tensor added."""
        return LowerTriangularMaskWithTensorBias(bias)


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    """`LowerTriangularMask` plus a tensor."""

    def __init__(self, bias: Tensor) -> None:
        self._bias = bias

    def to(self, device: Any) -> Any:
        """With the tensor on that device."""
        return type(self)(self._bias.to(device))

    def materialize(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = "cpu") -> Tensor:
        """The tensor, with `-inf` above the diagonal."""
        return super().materialize(shape, dtype, device) + self._bias

    def _options(self, device: torch.device) -> dict[str, Any]:
        return {**super()._options(device), "bias": self._bias}


class LowerTriangularFromBottomRightMask(AttentionBias):
    """Causal, with the last query seeing every key."""

    _causal = "bottom_right"

    def make_local_attention(self, window_size: int) -> "LowerTriangularFromBottomRightLocalAttentionMask":
        """With each query seeing at most `window_size` keys."""
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)


@dataclass
class LowerTriangularFromBottomRightLocalAttentionMask(LowerTriangularFromBottomRightMask):
    """`LowerTriangularFromBottomRightMask`, over each query's last `_window_size` keys."""

    _window_size: int


@dataclass
class LocalAttentionFromBottomRightMask(AttentionBias):
    """So many keys on each side of the diagonal that ends at the last key."""

    window_left: int
    window_right: int

    def _window(self) -> tuple[int, int]:
        return as_int("window_left", self.window_left), as_int("window_right", self.window_right)


class _SeqLenInfo:
    """The sequences of one side, under the names that callers of xformers read."""

    def __init__(self, lengths: Iterable[int], device: Any) -> None:
        listed = [as_int("each sequence length", length) for length in lengths]
        self.packing, self.device = Packing.from_lengths(listed), device
        self.seqstart_py = [0, *itertools.accumulate(listed)]
        self.min_seqlen, self.max_seqlen = min(listed, default=0), max(listed, default=0)

    @property
    def seqstart(self) -> Tensor:
        device = self.device or ("cuda" if torch.cuda.is_available() else "cpu")
        return torch.tensor(self.seqstart_py, dtype=torch.int32, device=device)

    def intervals(self) -> Iterable[tuple[int, int]]:
        return itertools.pairwise(self.seqstart_py)

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        self._check("the tensor", x)
        batch_sizes = batch_sizes or [1] * (len(self.seqstart_py) - 1)
        ends = [self.seqstart_py[count] for count in itertools.accumulate(batch_sizes)]
        return [part.unflatten(0, (size, -1)) for size, part in zip(batch_sizes, x.squeeze(0).tensor_split(ends[:-1]))]

    def _check(self, name: str, x: Tensor) -> None:
        if x.shape[:2] != (1, self.seqstart_py[-1]):
            raise ValueError(f"for this mask, {name} must be [1, {self.seqstart_py[-1]}, ...], got {tuple(x.shape)}")


@dataclass
class BlockDiagonalMask(AttentionBias):
    """Sequences joined in one row, `[1, T, ...]`. Each sees only itself."""

    q_seqinfo: _SeqLenInfo
    k_seqinfo: _SeqLenInfo
    _batch_sizes: Sequence[int] | None = None

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Iterable[int], kv_seqlen: Iterable[int] | None = None, *, device: Any = None
    ) -> Any:
        """From each sequence's number of queries, and of keys if that differs."""
        queries = _SeqLenInfo(q_seqlen, device)
        keys = queries if kv_seqlen is None else _SeqLenInfo(kv_seqlen, device)
        return cls(queries, queries if keys.seqstart_py == queries.seqstart_py else keys)

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple[Any, Tensor]:
        """Batches `[B_i, S_i, ...]` -> their mask, and the one row that holds them all."""
        return cls._of_batches(tensors, tensors), _joined(tensors)

    @classmethod
    def from_tensor_lists_qkv(
        cls, tensors_q: Sequence[Tensor], tensors_k: Sequence[Tensor], tensors_v: Sequence[Tensor] | None = None
    ) -> tuple[Any, Tensor, Tensor, Tensor | None]:
        """`from_tensor_list` for queries, keys and values."""
        values = None if tensors_v is None else _joined(tensors_v)
        return cls._of_batches(tensors_q, tensors_k), _joined(tensors_q), _joined(tensors_k), values

    def split_queries(self, tensor: Tensor) -> list[Tensor]:
        """The row of queries, or of outputs, as the batches that it was made from."""
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    split = split_queries

    def split_kv(self, tensor: Tensor) -> list[Tensor]:
        """`split_queries` for keys or values."""
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    def make_causal(self) -> "BlockDiagonalCausalMask":
        """With each block causal from its top left."""
        return BlockDiagonalCausalMask(*self._fields())

    def make_causal_from_bottomright(self) -> "BlockDiagonalCausalFromBottomRightMask":
        """With each block causal from its bottom right."""
        return BlockDiagonalCausalFromBottomRightMask(*self._fields())

    def make_local_attention(self, window_size: int) -> "BlockDiagonalCausalLocalAttentionMask":
        """`make_causal`, with each query seeing at most `window_size` keys."""
        return BlockDiagonalCausalLocalAttentionMask(*self._fields(), window_size)

    def make_local_attention_from_bottomright(
        self, window_size: int
    ) -> "BlockDiagonalCausalLocalAttentionFromBottomRightMask":
        """`make_causal_from_bottomright`, with each query seeing at most `window_size` keys."""
        return BlockDiagonalCausalLocalAttentionFromBottomRightMask(*self._fields(), window_size)

    @classmethod
    def _of_batches(cls, *sides: Sequence[Tensor]) -> Any:
        lengths = ([x.shape[1] for x in side for _ in range(x.shape[0])] for side in sides)
        return dataclasses.replace(cls.from_seqlens(*lengths), _batch_sizes=[x.shape[0] for x in sides[0]])

    def _fields(self) -> tuple[_SeqLenInfo, _SeqLenInfo, Sequence[int] | None]:
        return self.q_seqinfo, self.k_seqinfo, self._batch_sizes

    def _blocks(self, queries: int, keys: int) -> Iterable[tuple[tuple[int, int], tuple[int, int]]]:
        return zip(self.q_seqinfo.intervals(), self.k_seqinfo.intervals())

    def _options(self, device: torch.device) -> dict[str, Any]:
        packings = {"packing": self.q_seqinfo.packing.to(device), "kv_packing": self.k_seqinfo.packing.to(device)}
        return {**super()._options(device), **packings}


class BlockDiagonalCausalMask(BlockDiagonalMask):
    """In each block, query `i` sees the keys `j <= i`."""

    _causal = "top_left"


class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    """Each block is causal, with its last query seeing all its keys."""

    _causal = "bottom_right"


@dataclass
class BlockDiagonalCausalLocalAttentionMask(BlockDiagonalCausalMask):
    """`BlockDiagonalCausalMask`, over each query's last `_window_size` keys."""

    _window_size: int = 0


@dataclass
class BlockDiagonalCausalLocalAttentionFromBottomRightMask(BlockDiagonalCausalFromBottomRightMask):
    """`BlockDiagonalCausalFromBottomRightMask`, over each query's last `_window_size` keys."""

    _window_size: int = 0


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.flatten(0, 1) for x in tensors])[None]
