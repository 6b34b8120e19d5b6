"""Blocks of tokens and of scores as the matmuls take them: some columns at a time, through TMA."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from anyattn.compat.triton_launcher import new_descriptor
from anyattn.kernels.common.tiles import Work
from anyattn.kernels.hopper.arguments import TILE
from anyattn.kernels.portable import descriptors, memory
from anyattn.kernels.portable.arguments import Rows
from anyattn.kernels.portable.memory import FAR, Tokens

DEPTH = tl.constexpr(64)  # that a matmul sums in one step


def _descriptor(x: Tensor, shape: list[int], strides: list[int], *block: int) -> Any:
    box = [*[1] * (len(shape) - 2), *block]
    return new_descriptor(TensorDescriptor, base=x, shape=shape, strides=strides, block_shape=box)


def tokens_of(x: Tensor, tokens: int, columns: int) -> Any:
    """With its head axis last but one, Triton would take a block through registers on its way to a matmul."""
    return _descriptor(x, *descriptors.axes(x, heads_first=True), tokens, columns)


def scores_of(x: Tensor, queries: int, keys: int) -> Any:
    """x: `[entries, TILE, TILE]`."""
    return _descriptor(x, [*x.shape], [*x.stride()], queries, keys)


@triton.jit
def _load(
    x: tl.tensor, batch: tl.tensor, token: tl.tensor, end: tl.tensor, head: tl.tensor, column: tl.tensor
) -> tl.tensor:
    if len(x.block_shape) == 4:
        block = x.load([batch, head, token, column]).reshape(x.block_shape[2], x.block_shape[3])
    else:
        block = x.load([FAR, end, head, FAR - end + token, column]).reshape(x.block_shape[3], x.block_shape[4])
    return block


@triton.jit
def load_queries(x: tl.tensor, tile: Work, first: tl.tensor, head: tl.tensor, column: tl.tensor) -> tl.tensor:
    return _load(x, tile.sequence, tile.q_start + first, tile.q_start + tile.q_len, head, column)


@triton.jit
def load_keys(x: tl.tensor, tile: Work, first: tl.tensor, head: tl.tensor, column: tl.tensor) -> tl.tensor:
    return _load(x, tile.sequence, tile.k_start + first, tile.k_start + tile.k_len, head, column)


@triton.jit
def load_scores(x: tl.tensor, entry: tl.tensor, query: tl.tensor, key: tl.tensor) -> tl.tensor:
    return x.load([entry, query, key]).reshape(x.block_shape[1], x.block_shape[2])


@triton.jit
def store_scores(x: tl.tensor, entry: tl.tensor, block: tl.tensor) -> None:
    x.store([entry, 0, 0], block.to(x.dtype).reshape(1, TILE, TILE))


@triton.jit
def own_queries(tile: Work, offset: tl.tensor) -> Tokens:
    return Tokens(tile.sequence, tile.q_start + tile.first, offset, offset < tile.q_len - tile.first)


@triton.jit
def columns(x: Rows, tokens: Tokens, head: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """Pointers, and which of them exist."""
    column = first + tl.arange(0, WIDTH)[None, :]
    return memory.pointers_to(x, tokens, head) + column, tokens.exists[:, None] & (column < x.SIZE)


@triton.jit
def store(x: Rows, tokens: Tokens, head: tl.tensor, first: tl.tensor, block: tl.tensor) -> None:
    pointers, exists = columns(x, tokens, head, first, block.shape[1])
    tl.store(pointers, block, exists)
