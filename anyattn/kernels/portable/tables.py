"""Tile sizes for each target. The kernels are the same everywhere; a new GPU costs a few rows here.

The `hopper` rows are measured. So are `large` and `small` up to heads of 256, on Hopper with Ampere's instructions.
The others are chosen to fit each target's shared memory without heavy spills.
"""

import re
from typing import Any, NamedTuple

import torch

from anyattn.core.profile import Profile
from anyattn.kernels.launch import TRITON_VERSION, Target, target

ALL_REGISTERS = 255  # as a cap; with none, ptxas may fall to 32 registers when it has to spill


class Tile(NamedTuple):
    m: int  # query rows
    n: int  # keys
    warps: int = 4
    stages: int = 3
    two_loops: bool = False  # give the blocks that need no mask a loop of their own
    branch: bool = False  # or else let them skip the mask in the one loop
    registers: int | None = None  # a cap, which lets more programs share an SM
    descriptors: bool = False  # stream blocks through TMA
    heads_first: int = 0  # in walks up to this long, neighbouring programs take the same tile of different heads


class Tiling(NamedTuple):
    forward: Tile
    query: Tile
    keys: tuple[Tile, ...]  # one kernel for both gradients, or one for the keys' and one for the values'
    bias: Tile
    short: Tile | None = None  # the whole backward of packed sequences whose keys fit it
    few_keys: Tile | None = None  # likewise for a dense call


def _uniform(m: int, n: int, warps: int, stages: int, apart: bool = False) -> Tiling:
    """A key tile is the query tile on its side."""
    forward = Tile(m, n, warps, stages, two_loops=True, registers=ALL_REGISTERS)
    back = forward._replace(n=min(n, 32), two_loops=False)
    keys = back._replace(m=back.n, n=m)
    return Tiling(forward, back, (keys, keys) if apart else (keys,), back._replace(stages=1))


def _streamed(m: int, n: int, warps: int = 4, stages: int = 3, **rest: Any) -> Tile:
    return Tile(m, n, warps, stages, branch=True, descriptors=True, **rest)


def _narrow(*sizes: int, **rest: Any) -> Tile:
    return _streamed(*sizes, heads_first=2048, **rest)


def _two_loops(*sizes: int) -> Tile:
    return _streamed(*sizes, two_loops=True)


def _tile(m: int, n: int, stages: int, registers: int = ALL_REGISTERS, **rest: Any) -> Tile:
    return Tile(m, n, stages=stages, registers=registers, heads_first=2048, **rest)


def _looped(*sizes: int, **rest: Any) -> Tile:
    """With `mma.sync`, a branch between two products would give them different layouts."""
    return _tile(*sizes, two_loops=True, **rest)


_HOPPER_64 = Tiling(
    _narrow(64, 32, registers=80),
    _narrow(64, 32),
    (_narrow(32, 64, registers=168),),
    Tile(64, 64),
    short=Tile(16, 64, registers=128, descriptors=True),
    few_keys=Tile(128, 128, 8, descriptors=True),
)
_HOPPER_128 = Tiling(_streamed(64, 64), _streamed(128, 64, 8), (_streamed(64, 64, 4, 2),), Tile(64, 64, stages=2))
_HOPPER_FLOAT32 = Tiling(_tile(64, 32, 1, 128), _tile(64, 32, 1, 168), (_tile(32, 64, 1),), _tile(64, 32, 1))

# With `mma.sync` each warp loads the whole streamed block, so shared memory bounds it unless a warp owns 32 rows.
_AMPERE_64 = Tiling(
    _looped(64, 32, 3, 96),
    _tile(64, 32, 3, 128),
    (_tile(32, 64, 3, 168),),
    Tile(64, 32, stages=2),
    short=_tile(16, 64, 3, 168),
    few_keys=_tile(16, 128, 3),
)
_AMPERE_128 = Tiling(
    _looped(128, 32, 3),
    _looped(128, 32, 2),
    (_looped(32, 128, 2), _looped(32, 128, 3)),
    Tile(64, 32, stages=1),
    short=_tile(16, 64, 3),
)
_AMPERE_256 = Tiling(_looped(64, 32, 2), _looped(64, 32, 2), (_looped(32, 64, 2),) * 2, _tile(32, 16, 1))
_AMPERE_CLASSES = {
    (128, "dense"): _AMPERE_64._replace(
        forward=_looped(128, 32, 3, 168), query=_looped(64, 32, 3, 128), keys=(_tile(32, 128, 3),)
    ),
    (128, "listed"): _AMPERE_64._replace(forward=_looped(64, 32, 3, 128), query=_looped(64, 32, 3, 128)),
    (128, "bias"): _AMPERE_64._replace(forward=_tile(64, 32, 3, 128), query=_tile(64, 32, 3, 168)),
    (256, "listed"): _AMPERE_128._replace(
        forward=_looped(64, 64, 2), query=_looped(64, 32, 2), keys=(_looped(16, 64, 3),)
    ),
    (256, "bias"): _AMPERE_128._replace(forward=_tile(64, 32, 2), query=_tile(64, 32, 2), keys=(_tile(16, 64, 2),)),
    **dict.fromkeys(
        [(512, "listed"), (512, "bias")],
        _AMPERE_256._replace(forward=_tile(64, 16, 2), query=_tile(64, 16, 2), keys=(_tile(16, 64, 2),) * 2),
    ),
    (512, "float32"): Tiling(
        _tile(32, 16, 2, warps=2), _tile(32, 16, 2, warps=2), (_tile(16, 32, 2, warps=2),) * 2, _tile(32, 16, 1)
    ),
    **dict.fromkeys(
        [(128, "float32"), (256, "float32")],
        Tiling(_tile(64, 16, 2, 168), _tile(64, 16, 2), (_tile(16, 64, 2),), _tile(32, 32, 1)),
    ),
}

# Rows are keyed on the bytes in a head, rounded up to a power of two: 128 is 64 half-precision elements.
TABLES: dict[str, dict[int, Tiling]] = {
    "hopper": {
        128: _HOPPER_64,
        256: _HOPPER_128,
        512: Tiling(
            _streamed(128, 64, 8, 2),
            _streamed(128, 32, 8),
            (_streamed(32, 128, 8), _streamed(64, 128, 8, 2)),
            Tile(64, 32, 4, 1),
        ),
        1024: Tiling(
            _streamed(64, 32, 8, 2, registers=ALL_REGISTERS),
            _streamed(64, 32, 8, 1, registers=ALL_REGISTERS),
            tuple(_narrow(32, 64, 8, stages, registers=ALL_REGISTERS) for stages in (1, 2)),
            Tile(32, 32, 8, 1, registers=ALL_REGISTERS),
        ),
        2048: _uniform(16, 16, 8, 1, apart=True),
    },
    "blackwell": {
        128: _uniform(128, 64, 4, 3),
        256: _uniform(64, 64, 4, 2),
        512: _uniform(64, 32, 8, 2, apart=True),
        1024: _uniform(32, 16, 8, 1, apart=True),
        2048: _uniform(16, 16, 8, 1, apart=True),
    },
    "large": {  # 163 KiB
        128: _AMPERE_64,
        256: _AMPERE_128,
        512: _AMPERE_256,
        1024: _uniform(32, 16, 8, 1, apart=True),
        2048: _uniform(16, 16, 8, 1, apart=True),
    },
    "small": {  # 99 KiB. These chips multiply slowly for their shared memory, so the keys' kernel repeats no product.
        128: _AMPERE_64,
        256: _AMPERE_128._replace(forward=_looped(128, 32, 2), query=_looped(128, 32, 3), keys=(_looped(16, 64, 3),)),
        512: _AMPERE_256,
        1024: _uniform(16, 16, 4, 1, apart=True),
    },
    "cdna": {
        128: _uniform(128, 64, 4, 1),
        256: _uniform(64, 32, 4, 1),
        512: _uniform(32, 32, 4, 1, apart=True),
        1024: _uniform(16, 16, 4, 1, apart=True),
    },
    "rdna": {
        128: _uniform(64, 16, 4, 1),
        256: _uniform(64, 16, 4, 1, apart=True)._replace(query=Tile(64, 16, 8, 1), bias=Tile(32, 16, 4, 1)),
        512: _uniform(16, 16, 4, 1, apart=True),
        1024: _uniform(16, 16, 8, 1, apart=True),
    },
    "rdna2": {  # no matrix unit
        128: _uniform(32, 16, 8, 1),
        256: _uniform(16, 16, 8, 1),
        512: _uniform(16, 16, 8, 1, apart=True),
        1024: _uniform(16, 16, 8, 1, apart=True),
    },
}

MMA_SYNC = ("large", "small")  # the tables of targets whose products are Ampere's, a warp at a time

# Rows that replace a table's for a class of call: dense without a window, a learned bias, a scanned mask, ranges,
# blocks of 128 tokens or more, or float32.
CLASSES: dict[tuple[str, int, str], Tiling] = {
    ("hopper", 128, "dense"): _HOPPER_64._replace(
        forward=_streamed(64, 64), query=_streamed(64, 64), keys=(_streamed(64, 64, registers=168),)
    ),
    ("hopper", 128, "bias"): _HOPPER_64._replace(
        forward=_narrow(64, 32, registers=96), keys=(_narrow(32, 64, 4, 2, registers=128),)
    ),
    ("hopper", 128, "listed"): _HOPPER_64._replace(keys=(_narrow(32, 64, 4, 2, registers=128),)),
    ("hopper", 128, "blocks"): _HOPPER_64._replace(
        forward=_two_loops(128, 64), query=_two_loops(128, 64, 4, 2), keys=(_two_loops(64, 64),)
    ),
    ("hopper", 256, "listed"): _HOPPER_128._replace(
        forward=_two_loops(64, 64, 4, 2), query=_two_loops(64, 64, 4, 2), keys=(_two_loops(64, 64, 4, 2),)
    ),
    ("hopper", 256, "ranges"): _HOPPER_128._replace(query=_streamed(64, 64)),
    ("hopper", 128, "float32"): _HOPPER_FLOAT32,
    ("hopper", 256, "float32"): _HOPPER_FLOAT32,
    ("hopper", 512, "float32"): Tiling(_tile(64, 64, 1), _tile(64, 64, 1), (_tile(32, 64, 1),) * 2, _tile(32, 32, 1)),
    ("hopper", 1024, "float32"): _uniform(16, 16, 4, 2, apart=True)._replace(forward=_tile(64, 32, 1)),
    **{(name, *row): tiling for name in MMA_SYNC for row, tiling in _AMPERE_CLASSES.items()},
}

# Each target's table and its limit on shared memory, in bytes.
TARGETS: dict[str, tuple[str, int]] = {
    "sm80": ("large", 166_912),
    "sm86": ("small", 101_376),
    "sm89": ("small", 101_376),
    "sm90": ("hopper", 232_448),
    "sm100": ("blackwell", 232_448),
    "sm120": ("small", 101_376),
    "gfx90a": ("cdna", 65_536),
    "gfx942": ("cdna", 65_536),
    "gfx950": ("cdna", 163_840),
    "gfx1030": ("rdna2", 65_536),
    "gfx1100": ("rdna", 65_536),
    "gfx1151": ("rdna", 65_536),
    "gfx1201": ("rdna", 65_536),
}
_GCN = re.compile(r"gfx([6-8]..|90[0-79c])")  # gfx908 and gfx90a are CDNA
_WITHOUT_DOT = ("gfx1010", "gfx1013")


def family(found: Target) -> str:
    """A chip that is not listed gets its vendor's most cautious table."""
    if found.arch in TARGETS:
        return TARGETS[found.arch][0]
    if found.backend == "cuda":
        return "small"
    return "cdna" if found.arch.startswith("gfx9") else "rdna2" if found.arch.startswith("gfx10") else "rdna"


def table(found: Target) -> dict[int, Tiling]:
    return TABLES[family(found)]


def tiling(found: Target, head_bytes: int, call_class: str, measured: Profile) -> Tiling:
    """The row that `anyattn tune` measured for a class of call, or else the built-in one."""
    if (saved := measured.tiles.get(row_name(head_bytes, call_class))) is not None:
        return Tiling(**{part: _from_json(tiles) for part, tiles in saved.items()})
    return CLASSES.get((family(found), head_bytes, call_class), table(found)[head_bytes])


def row_name(head_bytes: int, call_class: str) -> str:
    return f"{head_bytes} bytes, {call_class}"


def to_json(part: Any) -> Any:
    """A Tiling, or one of its fields."""
    if isinstance(part, (Tile, Tiling)):
        return {name: to_json(value) for name, value in part._asdict().items()}
    return [*map(to_json, part)] if isinstance(part, tuple) else part


def _from_json(part: Any) -> Any:
    return tuple(map(_from_json, part)) if isinstance(part, list) else part and Tile(**part)


def head_bytes(size: int, dtype: torch.dtype) -> int:
    return max(128, (1 << (size - 1).bit_length()) * dtype.itemsize)


def unsupported(device: torch.device, size: int = 1, dtype: torch.dtype = torch.float16) -> str | None:
    """Why the kernels cannot run heads of this size on the device."""
    found = target(device)
    if TRITON_VERSION < (3, 3):
        return f"needs Triton 3.3 or later, got {'.'.join(map(str, TRITON_VERSION))}"
    if found.backend not in ("cuda", "hip", "interpreter"):
        return f"has no kernels for Triton's {found.backend} target"
    if found.backend == "cuda" and int(found.arch[2:]) < 80:
        return f"needs compute capability 8.0 or later, got {found.arch}"
    if _GCN.fullmatch(found.arch):
        return f"needs a CDNA or RDNA chip, got {found.arch}"
    if found.arch in _WITHOUT_DOT and TRITON_VERSION > (3, 6):
        return f"{found.arch} lacks an instruction that Triton uses after 3.6, and its compiler would end the process"
    if head_bytes(size, dtype) not in table(found):
        return f"{dtype} heads of {size} do not fit the shared memory of {found.arch}"
    return None
