"""Brings a call's packings to its device, and checks them against its tensors."""

from contextlib import suppress

import torch
from torch import Tensor

from anyattn.backends.triton import asserts_by_kernels, kernels
from anyattn.core import edits
from anyattn.core.call import Call
from anyattn.core.errors import KernelError
from anyattn.core.form import Packings
from anyattn.core.packing import Packing


def placed(call: Call, snapshots: Packings | None = None) -> Call:
    """The call with checked snapshots for its packings, and a tree turned into ranges."""
    packing, keys, device = call.packing, call.kv_packing, call.q.device
    if keys is None:
        return call
    if snapshots is None:
        if torch.compiler.is_compiling():
            moved = keys.to(device)
            snapshots = moved if packing is keys else packing and packing.to(device), moved
        else:
            moved = snapshot_of(keys, device)
            snapshots = moved if packing is keys else packing and snapshot_of(packing, device), moved
    # The host can check what it holds, and say what is wrong.
    checked = [one if one and one.parts[0].is_cpu else snapshot for one, snapshot in zip((packing, keys), snapshots)]
    check_fits(checked[0], checked[1], call.q, call.k)
    if snapshots[1] is not None and snapshots[1].layout == "groups":
        roots, ranges, positions = snapshots[1].as_ranges(call.k.shape[0])
        return call._replace(packing=roots, kv_packing=roots, ranges=ranges, positions=positions)
    return call._replace(packing=snapshots[0], kv_packing=snapshots[1])


def snapshot_of(packing: Packing, device: torch.device) -> Packing:
    return packing.snapshot(device, require_same)


def check_fits(packing: Packing | None, keys: Packing | None, q: Tensor, k: Tensor) -> None:
    """As `Packing.check_fits` for both, with one launch for each where the device has to check."""
    if packing is not None:
        _check_fits(packing, (q.shape[0] if packing is not keys else min(q.shape[0], k.shape[0]),))
    if keys is not None and keys is not packing:
        _check_fits(keys, k.shape[:-2])


def _check_fits(packing: Packing, shape: tuple[int, ...]) -> None:
    offsets = packing.parts[0]
    if packing.knows_lengths or len(shape) > 1 or offsets.is_cpu or not asserts_by_kernels(offsets):
        return packing.check_fits(shape)
    try:
        packing.cached(shape, lambda: kernels("checks").require_offsets(offsets, shape[0]))
    except KernelError:
        packing.check_fits(shape)


def require_same(seen: Tensor, given: Tensor) -> None:
    comparer(given)(seen, given)


def comparer(given: Tensor) -> edits.RequireSame:
    """`edits.require_same` for eager calls on this tensor, in one launch where that can be."""
    if given.dim() == 1 and asserts_by_kernels(given):
        with suppress(KernelError):
            return kernels("checks").comparer(given.device, given.dtype)
    return edits.require_same
