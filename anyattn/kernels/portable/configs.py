"""Turns a table's tiles and a call's options into what each kernel is compiled with."""

import functools
import math
from typing import Any, NamedTuple

import torch

from anyattn.core import profile
from anyattn.core.call import Call
from anyattn.kernels.launch import TRITON_VERSION, target
from anyattn.kernels.portable import tables
from anyattn.kernels.portable.arguments import Config
from anyattn.kernels.portable.mask_blocks import scans_bias
from anyattn.kernels.portable.tables import Tile

_MASK_BLOCK, _LARGE_MASK_BLOCK = 64, 128


class Kind(NamedTuple):
    """All that the choice of tiles depends on. No length or batch size is in it, so a new one compiles nothing."""

    device: torch.device
    dtype: torch.dtype
    heads: int
    kv_heads: int
    size: int  # the larger head size
    left: bool
    right: bool
    top_left: bool
    positive: bool
    exact_scale: bool
    listed: bool  # mask-block lists choose the blocks
    headed: bool  # and differ between heads
    bias: bool
    learned_bias: bool
    extras: int  # a rough count of the registers that options need: 1 fits under a cap
    dense: bool  # and without a window
    large_blocks: bool  # a block mask alone decides, and its blocks are whole large mask blocks
    only_ranges: bool  # ranges alone fill the lists


class Pass(NamedTuple):
    config: Config
    tile: Tile
    constants: dict[str, Any]  # for `launch`


class Passes(NamedTuple):
    forward: Pass
    query: Pass
    keys: tuple[Pass, ...]
    bias: Pass
    short: Pass | None
    few_keys: Pass | None
    num_sms: int
    widths: tuple[int, int]  # the narrowest and the widest part of a head


def passes(call: Call) -> Passes:
    q, mask, bias, blocks = call.q, call.mask, call.bias, call.block_mask
    scanned = []
    if mask is not None or bias is not None or blocks is not None:
        given = mask, bias if scans_bias(call) else None, None if blocks is None else blocks.grid
        scanned = [x for x in given if x is not None]
    only_blocks = blocks is not None and len(scanned) == 1 and call.ranges is None
    return _passes(
        profile.active(q.device),
        q.device,
        q.dtype,
        q.shape[-2],
        call.k.shape[-2],
        max(q.shape[-1], call.v.shape[-1]),
        call.left is not None and call.positions is None,
        call.right is not None,
        call.top_left,
        call.scale > 0,
        bias is not None or call.alibi_slopes is not None or math.frexp(call.softcap or call.scale)[0] == 0.5,
        bool(scanned) or call.ranges is not None or call.neighborhood is not None,
        bool(scanned) and any(x.shape[1] > 1 and x.stride(1) > 0 for x in scanned),
        bias is not None,
        call.bias_grad,
        (call.noise is not None)
        + (call.ranges is not None)
        + 2 * (call.alibi_slopes is not None or call.softcap is not None),
        call.kv_packing is None and call.left is None,
        only_blocks and not any(size % _LARGE_MASK_BLOCK for size in blocks.block_size),  # type: ignore[union-attr]
        call.ranges is not None and not scanned,
    )


@functools.cache
def _passes(measured: profile.Profile, *fields: Any) -> Passes:
    kind = Kind(*fields)
    family, wide = tables.family(target(kind.device)), tables.head_bytes(kind.size, kind.dtype)
    classes = {
        "float32": kind.dtype == torch.float32,
        "blocks": kind.large_blocks,
        "ranges": kind.only_ranges,
        "listed": kind.listed,
        "bias": kind.bias,
        "dense": kind.dense,
    }
    name = next((name for name, fits in classes.items() if fits and (family, wide, name) in tables.CLASSES), "")
    own = next((name for name, fits in classes.items() if fits), "other")
    if tables.row_name(wide, own) not in measured.tiles:
        own, measured = name, profile.BUILT_IN  # a measured row serves only the class that it ran on
    tiling = tables.tiling(target(kind.device), wide, own, measured)
    mask_block = _LARGE_MASK_BLOCK if name == "blocks" else _MASK_BLOCK
    fused = not (kind.listed or kind.bias or kind.dtype == torch.float32)
    pad = max(
        mask_block if kind.listed else 0, *(tile.m for tile in (*tiling.keys, tiling.bias))
    )  # the last block's overhang
    return Passes(
        _pass(kind, tiling.forward, "q", pad, mask_block),
        _pass(kind, tiling.query, "q", pad, mask_block),
        tuple(_pass(kind, tile, "k", pad, mask_block) for tile in tiling.keys),
        _pass(kind._replace(listed=False), tiling.bias, "bias", pad, mask_block),
        _pass(kind, tiling.short, "k", pad, mask_block) if tiling.short and fused else None,
        _pass(kind, tiling.few_keys, "k", pad, mask_block) if tiling.few_keys and fused else None,
        target(kind.device).num_sms,
        (_narrowest(kind, family, wide), _widest(kind, family)),
    )


def _narrowest(kind: Kind, family: str, wide: int) -> int:
    """On Hopper, ptxas 12.8 can address an operand from a register that it never set, and the results are wrong.

    That has been seen only for operands under 128 bytes wide that are loaded outside the pipeline, as lists, a bias,
    a wide head or float32's bfloat16 terms can make them. The offline compile test looks for such code.
    """
    pipelined = wide <= 256 and not (kind.listed or kind.bias or kind.dtype == torch.float32)
    return 16 if pipelined or family != "hopper" else 64


def _widest(kind: Kind, family: str) -> int:
    """For `mma.sync`, Triton spreads a program's warps along the longer side of its last product.

    Along the head, they would each load all of the tile's rows, and trade weights through shared memory. So no part is
    wider than a tile is tall. A head such as 40 is 32 + 16, which also keeps its unaligned rows from TMA.
    """
    mma_sync = family in tables.MMA_SYNC
    if kind.dtype == torch.float32 and kind.size <= 256:  # each part's product needs registers beside its sum
        return 32 if mma_sync else 64
    return 32 if 32 < kind.size <= 48 else 64 if mma_sync else 256


def _pass(kind: Kind, tile: Tile, axis: str, pad: int, mask_block: int) -> Pass:
    found, group = target(kind.device), kind.heads // kind.kv_heads
    nvidia, half = found.backend == "cuda", kind.dtype != torch.float32
    pack_gqa = 1 if kind.headed else group
    if kind.listed and axis == "q":
        pack_gqa = min(pack_gqa & -pack_gqa, 16)  # so that tiles divide mask blocks
    tile = _adapted(kind, tile, axis, pack_gqa, mask_block)
    config = Config(
        HEADS=kind.heads,
        GROUP=group,
        PACK_GQA=pack_gqa,
        BLOCK_M=tile.m,
        BLOCK_N=tile.n,
        MASK_BLOCK=mask_block if kind.listed else 0,
        LEFT=kind.left,
        RIGHT=kind.right,
        TOP_LEFT=kind.top_left,
        POSITIVE=kind.positive,
        EXACT_SCALE=kind.exact_scale,
        TWO_LOOPS=tile.two_loops,
        BRANCH=tile.branch and not tile.two_loops,
        PAD=pad,
        LEARNED_BIAS=kind.learned_bias,
        HEADS_FIRST=2**30 if tile.heads_first and (kind.left or (kind.right and axis == "k")) else tile.heads_first,
        PRECISION=None if half else "bf16x6" if nvidia else "ieee",
        FAST_TANH=nvidia and half,
    )
    constants: dict[str, Any] = {"config": config, "num_warps": tile.warps, "num_stages": tile.stages}
    if tile.registers and nvidia:
        constants["maxnreg"] = tile.registers
    return Pass(config, tile, constants)


def _adapted(kind: Kind, tile: Tile, axis: str, pack_gqa: int, mask_block: int) -> Tile:
    """A table's tile, cut down to make room for what the call adds."""
    half, wide = kind.dtype != torch.float32, tables.head_bytes(kind.size, kind.dtype)
    family = tables.family(target(kind.device))
    if kind.listed:
        m, n = (
            min(tile.m, mask_block * pack_gqa if axis == "q" else mask_block),
            min(tile.n, mask_block),
        )  # a tile lies within one mask block
        if (m, n) != tile[:2] and wide <= 256:
            m, n = (m, min(n, 32)) if axis == "q" else (min(m, 32), n)
            tile = tile._replace(warps=4)
        tile = tile._replace(m=m, n=n, branch=family not in tables.MMA_SYNC)
    if not half and (family, wide, "float32") not in tables.CLASSES:
        # Six products stand for one, and need room for their operands. At 64 rows Blackwell's tensor memory lacks it.
        owned, walked = (64, 32) if wide <= 256 and family != "blackwell" else (32, 32) if wide <= 512 else (16, 16)
        warps = 4 if target(kind.device).backend == "cuda" else tile.warps  # Triton 3.6 faults on 64 x 16 with 8
        m, n = (walked, owned) if axis == "k" else (owned, walked)
        tile = tile._replace(
            m=min(tile.m, m), n=min(tile.n, n), warps=warps, stages=min(tile.stages, 2), two_loops=False, branch=False
        )
    crowded = (kind.bias and wide > 128) or (kind.listed and wide > 256)
    if crowded and tile.stages > 1 and (family, wide, "bias") not in tables.CLASSES:
        tile = tile._replace(stages=tile.stages - 1 if wide > 256 else 2)
    if kind.extras + kind.listed + kind.bias > (1 if half else 0) and tile.registers != tables.ALL_REGISTERS:
        tile = tile._replace(registers=None)
    return tile if half and TRITON_VERSION >= (3, 6) else tile._replace(descriptors=False)
