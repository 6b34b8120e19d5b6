"""A call as the arguments of a torch operator, for compiled graphs, dispatch modes and tensors without data.

`ops.operators` implements the operators. Plain eager calls skip them, which saves their host cost.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn.core.block_mask import BlockMask
from anyattn.core.call import Call
from anyattn.core.dropout import draw_noise
from anyattn.core.form import Packings
from anyattn.core.neighborhood import Neighborhood
from anyattn.core.packing import Packing, Snapshot
from anyattn.dispatch import flops, replay


class Operands(NamedTuple):
    """The rarer come later: torch drops trailing defaults, and each argument that it passes on costs host time."""

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float
    training: bool = False
    right: int | None = None
    cu_q: Tensor | None = None
    top_left: bool = False
    left: int | None = None
    dropout: float = 0.0
    noise: Tensor | None = None
    mask: Tensor | None = None
    cu_k: Tensor | None = None
    bias: Tensor | None = None
    bias_grad: bool = False
    softcap: float | None = None
    sinks: Tensor | None = None
    deterministic: bool = False
    return_lse: bool = False
    ranges: Tensor | None = None
    groups: Tensor | None = None
    alibi_slopes: Tensor | None = None
    starts: Tensor | None = None
    block_table: Tensor | None = None
    block_mask: Tensor | None = None
    block_size: list[int] | None = None
    neighborhood: list[int] | None = None
    backend: str | None = None
    seed: Tensor | None = None  # see `replay`

    def packings(self) -> Packings:
        """A graph may reuse a buffer of offsets without a trace, so they are new and know nothing."""
        packing = None if self.cu_q is None else Snapshot(self.cu_q, self.groups)
        return packing, packing if self.cu_k is None else Snapshot(self.cu_k, None, self.starts, self.block_table)


_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    float: "float",
    bool: "bool",
    int: "SymInt",
    list[int]: "SymInt[]",
    str: "str",
}
_TYPES |= {kind | None: f"{name}?" for kind, name in _TYPES.items()}
_NAMES, _CALL_NAMES = Operands._fields, Call._fields
_DEFAULTS = {name: f"={value}" for name, value in Operands._field_defaults.items()}
ARGUMENTS = ", ".join(
    f"{_TYPES[kind]} {name}{_DEFAULTS.get(name, '')}" for name, kind in Operands.__annotations__.items()
)


def attend(call: Call, backend: str | None) -> tuple[Tensor, Tensor]:
    if not torch.compiler.is_compiling():
        flops.register(unflatten)
    return torch.ops.anyattn.attention(*flatten(call, backend))


def flatten(call: Call, backend: str | None) -> list[Any]:
    packing, keys, blocks = call.packing, call.kv_packing, call.block_mask
    # Host offsets are passed where they are: the operator checks them there, then moves them.
    cu_k, groups, starts, table = _parts(keys, call)
    given: dict[str, Any] = dict(zip(_CALL_NAMES, call))
    noise, seed = _drawn(call, backend) if call.dropout > 0 and call.noise is None else (call.noise, None)
    given.update(
        noise=noise,
        cu_q=cu_k if keys is packing else _parts(packing, call)[0],
        cu_k=None if keys is packing else cu_k,
        groups=groups,
        starts=starts,
        block_table=table,
        block_mask=None if blocks is None else blocks.grid,
        block_size=None if blocks is None else list(blocks.block_size),
        neighborhood=None if call.neighborhood is None else call.neighborhood.flatten(),
        backend=backend,
        seed=seed,
    )
    return [given[name] for name in _NAMES]


def _parts(packing: Packing | None, call: Call) -> list[Any]:
    """A compiled backward gets copies, since a collective may write the next batch's offsets before it runs."""
    if packing is None:
        return [None] * 4
    copies = call.training and torch.compiler.is_compiling()
    return [torch.ops.anyattn.copy(x) if copies and x is not None else x for x in packing.parts]


def _drawn(call: Call, backend: str | None) -> tuple[Tensor, Tensor | None]:
    noise = draw_noise(call.q, call.k)
    if backend != "reference" and torch.compiler.is_compiling() and replay.is_wanted(call.q.device):
        return torch.ops.anyattn.draw(noise)
    return noise, None


def unflatten(*arguments: Any) -> tuple[Call, str | None]:
    given = Operands(*arguments)
    packing, keys = given.packings()
    block_size: Any = given.block_size
    fields = dict(
        zip(_NAMES, given),
        packing=packing,
        kv_packing=keys,
        ranges=None if given.ranges is None else given.ranges.contiguous(),
        block_mask=None if given.block_mask is None else BlockMask(given.block_mask, block_size),
        neighborhood=None if given.neighborhood is None else Neighborhood.unflatten(given.neighborhood),
        stateless=given.seed is None,
        positions=None,
    )
    return Call._make(map(fields.get, Call._fields)), given.backend
