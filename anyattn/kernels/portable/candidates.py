"""The tiles that `anyattn tune` tries for each pass, likeliest first. One that does not fit is dropped."""

from collections.abc import Iterator
from typing import Any

from anyattn.kernels.launch import TRITON_VERSION, Target
from anyattn.kernels.portable.tables import ALL_REGISTERS, MMA_SYNC, Tile, Tiling, family

# (tokens that a program owns, tokens in each step of its walk, warps, pipeline stages), by the bytes in a head
_SHAPES = {
    128: ((64, 64, 4, 3), (64, 32, 4, 3), (128, 64, 4, 3), (128, 64, 8, 3), (128, 32, 4, 3), (64, 16, 4, 2)),
    256: ((64, 64, 4, 3), (128, 64, 8, 3), (64, 64, 4, 2), (64, 32, 4, 3), (128, 32, 4, 2), (64, 16, 4, 2)),
    512: ((128, 64, 8, 2), (128, 32, 8, 3), (64, 32, 4, 2), (64, 32, 8, 2), (32, 32, 4, 1), (32, 16, 4, 1)),
}
_MOST_SUMMED = 4096  # bytes of keys to a warp, up to which its registers hold both gradients
_WORKING_REGISTERS = 48
_WHOLE_BACKWARD = {"short": ((16, 64, 4), (32, 64, 4)), "few_keys": ((128, 128, 8), (64, 128, 8), (16, 128, 4))}
_REGISTER_CAPS = {"forward": (80, 96, 128), "query": (128, 168), "keys": (128, 168), "short": (128,), "few_keys": ()}


def first_round(target: Target, head_bytes: int, part: str) -> Iterator[Any]:
    """Values for one field of a Tiling, which differ in shape."""
    nvidia = target.backend == "cuda"
    descriptors = nvidia and int(target.arch[2:]) >= 90 and TRITON_VERSION >= (3, 6)
    if part in _WHOLE_BACKWARD:
        yield None
        yield from (Tile(*shape, descriptors=descriptors) for shape in _WHOLE_BACKWARD[part])
        return
    mma_sync = family(target) in MMA_SYNC
    masking: dict[str, Any] = {"two_loops": True, "registers": ALL_REGISTERS} if mma_sync else {"branch": True}
    for owned, walked, warps, stages in _SHAPES[head_bytes]:
        m, n = (walked, owned) if part == "keys" else (owned, walked)
        tile = Tile(m, n, warps, stages if nvidia else 1, descriptors=descriptors, heads_first=2048, **masking)
        apart = head_bytes >= 512 or owned * head_bytes // warps > _MOST_SUMMED
        yield tile if part != "keys" else (tile, tile) if apart else (tile,)


def second_round(target: Target, head_bytes: int, tiling: Tiling, part: str) -> Iterator[Any]:
    """The first round's winner, changed in one way at a time."""
    if (best := getattr(tiling, part)) is None:
        return
    tile = best[0] if part == "keys" else best
    changes: list[dict[str, Any]] = []
    if target.backend == "cuda" and tile.warps == 4:
        owned = tile.m if part in ("forward", "query") else tile.n * (1 if part == "keys" and len(best) > 1 else 2)
        sums = owned * (head_bytes // 2) // 128  # in each thread's registers
        changes += [{"registers": cap} for cap in _REGISTER_CAPS[part] if cap >= sums + _WORKING_REGISTERS]
    if part not in _WHOLE_BACKWARD:
        changes += [{"heads_first": 0 if tile.heads_first else 2048}, {"two_loops": not tile.two_loops}]
        changes += [{"stages": 2 if tile.stages != 2 else 3}]
    for change in changes:
        yield tuple(one._replace(**change) for one in best) if part == "keys" else tile._replace(**change)
