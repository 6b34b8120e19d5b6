"""Where the sequences of a batch lie along a packed token axis."""

import itertools
import operator
from array import array
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from anyattn.compat.modes import is_capturing, is_transformed
from anyattn.core.integers import MAX_TOKENS, Integers, as_int, as_integers, on_host, require
from anyattn.core.offsets import (
    check_offsets,
    differences,
    host_mask_maps,
    narrowed,
    per_row,
    places_of,
    ranks_of,
    running_offsets,
)

_Value = TypeVar("_Value")
_LENGTHS_RULE = f"lengths must be from 0 to {MAX_TOKENS}"


def _is_readable(values: Tensor) -> bool:
    return on_host(values) and not is_transformed() and not torch._C._is_tracing()


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _versioned(tensor: Tensor) -> Tensor:
    """A tensor of ours whose edits can be noticed, which one made in inference mode is not."""
    if torch.compiler.is_compiling() or not tensor.is_inference():
        return tensor
    with torch.inference_mode(False):
        return tensor.clone()


class Packing:
    """The sequences of one batch, laid end to end on a token axis `[T, ...]`.

    Build one per batch with a `from_*` method and give it to every layer, so that they share what is derived from it.

    Attributes:
        cu_seqlens: int32 `[sequences + 1]`; sequence `s` holds tokens `cu_seqlens[s]` to `cu_seqlens[s + 1]`.
        groups: for shared prefixes, int32 `[sequences, 3]`: the start and length of the prompt before each sequence
            (-1 and 0 for a prompt), and how many tokens, from the sequence's start, read it.
        starts, block_table: for a cache, as `from_cache` describes them.
    """

    # `(name, values)`: that module of `anyattn.kernels`, if it runs on the values. `backends.padding` supplies this.
    _kernels: Callable[[str, Tensor], Any] = staticmethod(lambda name, values: None)

    def __init__(
        self,
        cu_seqlens: Tensor,
        groups: Tensor | None = None,
        starts: Tensor | None = None,
        block_table: Tensor | None = None,
    ) -> None:
        self.cu_seqlens, self.groups, self.starts, self.block_table = cu_seqlens, groups, starts, block_table
        self._mask_maps: tuple[Tensor, Tensor] | None = None
        self._total: int | None = None  # kept beside the cache, which a compiled graph cannot read
        self._longest: int | None = None
        self._responses: Tensor | None = None  # on groups, the sequences that are not prompts
        self._cache: dict[Hashable, Any] = {}
        self._unwatched = False  # the offsets are the caller's, and their edits leave no trace, so nothing is kept
        self._version = 0 if torch.compiler.is_compiling() else _version(cu_seqlens)

    @classmethod
    def from_mask(cls, mask: Tensor, capacity: int | None = None) -> "Packing":
        """mask: `[B, S]`, non-zero at real tokens. `[[0, 1, 1], [1, 0, 0]]` keeps flat rows 1, 2 and 3.

        A device mask costs one sync, to learn `T`. With `capacity`, `T` is that number and there is none.
        """
        mask = torch.as_tensor(mask)
        if mask.dim() != 2:
            raise ValueError(f"mask must be [batch, length], got shape {tuple(mask.shape)}")
        if mask.numel() > MAX_TOKENS:
            raise ValueError(f"mask has {mask.numel()} positions; the limit is {MAX_TOKENS}")
        if capacity is None and (rows := cls._kernels("rows", mask)) and rows.suits(mask):
            indices, slots, offsets, lengths, _ = rows.mask_maps(mask)
            packing = cls(_versioned(offsets))
            packing._mask_maps, packing._cache["host_offsets"] = (indices, slots), [0, *itertools.accumulate(lengths)]
            return packing
        if mask.is_floating_point():
            require(mask >= 0, "mask must be 1 at real tokens and 0 at padding, not an additive mask", mask)
        if capacity is None and on_host(mask) and mask.numel() > 0:
            indices, slots, offsets = host_mask_maps(mask)
            packing = cls(_versioned(offsets))
            packing._mask_maps, packing._cache["host_offsets"] = (indices, slots), packing._read_offsets()
            return packing
        keep = mask.bool()
        packing = cls(_versioned(running_offsets(keep.sum(1, dtype=torch.int32), torch.int32)))
        if capacity is None:
            size = packing.total
        else:
            size = as_int("capacity", capacity)
            total = packing.cu_seqlens[-1]
            require(total <= size, "the number of tokens that mask keeps must not exceed capacity", total)
        slots = ranks_of(keep.flatten())
        packing._mask_maps = places_of(slots, size, -1), slots.view(keep.shape)
        return packing

    @classmethod
    def from_lengths(cls, lengths: Integers) -> "Packing":
        """lengths: `[sequences]`."""
        lengths = as_integers("lengths", lengths)
        if _is_readable(lengths):
            listed = lengths.tolist()
            offsets = [0, *itertools.accumulate(listed)]
            if min(listed, default=0) >= 0 and offsets[-1] <= MAX_TOKENS:
                return cls._from_host(offsets, listed)
        if (kernels := cls._kernels("offsets", lengths)) and (found := kernels.of_lengths(lengths)):
            require(found[1], _LENGTHS_RULE, lengths)
            return cls(_versioned(found[0]))
        require((lengths >= 0) & (lengths <= MAX_TOKENS), _LENGTHS_RULE, lengths)
        return cls.from_cu_seqlens(running_offsets(lengths))

    @classmethod
    def from_cu_seqlens(cls, cu_seqlens: Integers) -> "Packing":
        """cu_seqlens: `[sequences + 1]`, rising from 0. Tokens past its end belong to no sequence."""
        given, cu_seqlens = cu_seqlens, as_integers("cu_seqlens", cu_seqlens)
        if cu_seqlens.shape[0] == 0:
            raise ValueError("cu_seqlens must start at 0, got an empty list")
        offsets = narrowed(cu_seqlens)
        packing = cls(offsets if offsets is given else _versioned(offsets))
        packing._unwatched = offsets is given and not torch.compiler.is_compiling() and offsets.is_inference()
        if on_host(cu_seqlens):
            packing._learn_sizes()
        return packing

    @classmethod
    def from_position_ids(cls, position_ids: Integers, max_sequences: int | None = None) -> "Packing":
        """position_ids: `[T]` or `[B, S]`. A sequence starts at each row, and wherever the step is not +1.

        Device ids cost one sync, to count the sequences. With `max_sequences` there is none.
        """
        ids = as_integers("position_ids", position_ids, (1, 2))
        kernels = cls._kernels("offsets", ids) if max_sequences is None else None
        if kernels and (offsets := kernels.of_position_ids(ids)) is not None:
            packing = cls(_versioned(offsets))
            packing._total = ids.numel()
            return packing
        if max_sequences is None and _is_readable(ids) and 0 < ids.numel() <= MAX_TOKENS:
            ends = ids.flatten().diff().ne_(1).nonzero().tolist()
            listed = sorted({*range(0, ids.numel() + 1, ids.shape[-1]), *[end + 1 for (end,) in ends]})
            return cls._from_host(listed, differences(listed))
        ids = torch.atleast_2d(ids)
        first = (ids.diff(dim=1, prepend=ids[:, :1]) != 1).flatten()
        if max_sequences is None:
            starts = first.nonzero().view(-1)
        else:
            count, found = as_int("max_sequences", max_sequences), first.sum()
            require(found <= count, "the number of sequences in position_ids must not exceed max_sequences", found)
            starts = places_of(ranks_of(first), count, ids.numel())
        packing = cls.from_cu_seqlens(F.pad(starts, (0, 1), value=ids.numel()))
        packing._total = ids.numel()
        return packing

    @classmethod
    def from_groups(cls, prompt_lengths: Integers, response_lengths: Iterable[Integers]) -> "Packing":
        """Each prompt once, then its responses: `[4, 2], [[3, 5], [1]]` lays out 4, 3, 5, 2 and 1 tokens.

        A response sees its prompt and, causally, itself; its position ids continue from the prompt's.
        """
        prompts = as_integers("prompt_lengths", prompt_lengths).tolist()
        responses = [as_integers("each item of response_lengths", group).tolist() for group in response_lengths]
        if len(prompts) != len(responses):
            raise ValueError(f"response_lengths has {len(responses)} groups; prompt_lengths has {len(prompts)}")
        if not all(responses):
            raise ValueError("response_lengths must give each prompt at least one response (of any length, even 0)")
        lengths, groups, start = [], [], 0
        for prompt, group in zip(prompts, responses):
            lengths += [prompt, *group]
            groups += [(-1, 0, prompt + sum(group)), *((start, prompt, length) for length in group)]
            start += prompt + sum(group)
        packing = cls.from_lengths(lengths)
        packing.groups = torch.tensor(groups, dtype=torch.int32, device="cpu").view(-1, 3)
        packing._responses = (packing.groups[:, 0] >= 0).nonzero()[:, 0]
        packing._learn_sizes()
        return packing.to(prompt_lengths.device) if isinstance(prompt_lengths, Tensor) else packing

    @classmethod
    def from_cache(
        cls, lengths: Integers, *, starts: Integers | None = None, block_table: Integers | None = None
    ) -> "Packing":
        """A `kv_packing` for keys and values `[B, capacity, Hk, D]`: row `b` holds `lengths[b]` from `starts[b]`.

        With `block_table` (`[B, pages per row]`) they are `[pages, page size, Hk, D]`, and position `j` of row `b` is
        at `[block_table[b, j // page size], j % page size]`.
        """
        packing = cls.from_lengths(lengths)
        offsets = packing.cu_seqlens
        packing.starts = offsets.new_zeros(packing.count) if starts is None else per_row("starts", starts, 1, offsets)
        if block_table is None:
            return packing
        table = as_integers("block_table", block_table, (2,))
        packing = packing if table.is_cpu else packing.to(table.device)
        packing.block_table = per_row("block_table", table, 2, packing.cu_seqlens)
        return packing

    @classmethod
    def _from_host(cls, offsets: list[int], lengths: Iterable[int]) -> "Packing":
        """From valid offsets. A few numbers cost less in Python than in torch."""
        packing = cls(_versioned(torch.frombuffer(array("i", offsets), dtype=torch.int32).clone()))
        packing._cache["host_offsets"], packing._total, packing._longest = offsets, offsets[-1], max(lengths, default=0)
        return packing

    @property
    def device(self) -> torch.device:
        """Where the offsets are. `attention` moves them to its tensors' device, once."""
        return self.cu_seqlens.device

    @property
    def count(self) -> int:
        """The number of sequences, empty ones included."""
        return self.cu_seqlens.shape[0] - 1

    @property
    def lengths(self) -> Tensor:
        """int32 `[sequences]`."""
        return self.cu_seqlens.diff()

    @property
    def host_offsets(self) -> list[int]:
        """`cu_seqlens` as a list. It may cost one sync, once."""
        return self.cached("host_offsets", self._read_offsets)

    def sorted_lengths(self) -> list[int] | None:
        """`lengths` in rising order, if that needs no sync and no graph is being captured for other lengths."""
        if not self._knows_offsets():
            return None
        return self.cached("sorted_lengths", lambda: sorted(differences(self.host_offsets)))

    def known_prompts(self) -> int | None:
        """On groups, the number of prompts, if that needs no sync."""
        return None if self._responses is None else self.count - self._responses.shape[0]

    @property
    def total(self) -> int:
        """`T`: the tokens in all sequences, or the capacity. It may cost one sync, once."""
        if self._mask_maps is not None:
            return self._mask_maps[0].shape[0]
        if torch.compiler.is_compiling():
            return _traced_size(self.cu_seqlens[-1]) if self._total is None else self._total
        self._forget_if_edited()
        return self.host_offsets[-1] if self._total is None else self._total

    @property
    def max_length(self) -> int:
        """The longest sequence; on groups, the longest prompt plus response. It may cost one sync, once."""
        if torch.compiler.is_compiling():
            return _traced_size(F.pad(self.lengths, (0, 1)).max()) if self._longest is None else self._longest
        self._forget_if_edited()
        return (self._learn_sizes() if self._longest is None else self)._longest or 0

    @property
    def position_ids(self) -> Tensor:
        """int64 `[T]`: each token's position in its sequence, and 0 outside every sequence."""
        return self.positions(self.total)

    @property
    def previous(self) -> Tensor:
        """int64 `[T]`: the token whose logits predict each token, or -1."""
        return self.cached("previous", self._previous)

    @property
    def indices(self) -> Tensor:
        """int64 `[T]`: each token's place in the flattened padded batch, or -1 for unused capacity."""
        return self.padded_maps()[0]

    def positions(self, total: int) -> Tensor:
        """`position_ids` for a token axis of `total`, with no sync."""

        def build() -> Tensor:
            sequence, index = self._locate(total)
            if self.groups is not None:
                index = index + F.pad(self.groups[:, 1], (0, 1))[sequence]
            return torch.where(sequence < self.count, index, 0)

        return self.cached(("positions", total), build)

    def padded_maps(self, width: int | None = None) -> tuple[Tensor, Tensor]:
        """`indices` `[T]`, and the token at each padded position `[rows, width]`; both int64, -1 where there is none.

        A mask fixes the width; otherwise it defaults to `max_length`. On groups a prompt's tokens fill a place in
        each of its responses' rows, and `indices` names the first.
        """
        if self._mask_maps is not None:
            return self._mask_maps
        if self.starts is not None:
            raise ValueError("packing comes from from_cache, so it is only a kv_packing and has no padded form")
        size = self.max_length if width is None else width
        return self.cached(("padded_maps", size), lambda: self._right_padded(size))

    def to(self, device: torch.device | str | int) -> "Packing":
        """The same packing on `device`. The copy is made once."""
        device = torch.device(device)
        return self if device == self.cu_seqlens.device else self.cached(device, lambda: self._copy(device))

    def cached(self, key: Hashable, build: Callable[[], _Value]) -> _Value:
        """`build()`, run once per stream. Traced and captured graphs rebuild it, since their offsets change."""
        if torch.compiler.is_compiling():
            return build()
        if self.cu_seqlens.is_cuda and key != "host_offsets":
            if torch.cuda.is_current_stream_capturing():
                return build()
            key = key, torch._C._cuda_getCurrentRawStream(self.cu_seqlens.get_device())
        self._forget_if_edited()
        if key not in self._cache:
            self._cache[key] = build()
        return self._cache[key]

    def check_fits(self, shape: tuple[int, ...]) -> None:
        """Checks the offsets against a tensor's token axes: `(T,)`, or a cache's `(rows, capacity)`."""
        self.cached(shape, lambda: self._check_fits(shape))

    def edits(self) -> int:
        """A count that rises whenever `cu_seqlens` is written to."""
        return _version(self.cu_seqlens)

    def __repr__(self) -> str:
        kind = "groups" if self.groups is not None else "cache" if self.starts is not None else "sequences"
        return f"Packing({kind}, count={self.count}, device={self.device})"

    def __getstate__(self) -> dict[str, Any]:
        self._forget_if_edited()
        return {**self.__dict__, "_cache": {key: self._cache[key] for key in self._cache.keys() & {"host_offsets"}}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _version=_version(state["cu_seqlens"]))

    def _forget_if_edited(self) -> None:
        version = _version(self.cu_seqlens)
        if version != self._version or self._unwatched:
            self._cache, self._total, self._longest, self._version = {}, None, None, version

    def _knows_offsets(self) -> bool:
        self._forget_if_edited()
        return "host_offsets" in self._cache and not is_capturing(self.device)

    def _read_offsets(self) -> list[int]:
        with torch._C._DisableFuncTorch():  # the offsets are data, whatever transform is running
            offsets = torch.func.debug_unwrap(self.cu_seqlens).tolist()
        if offsets[0] != 0 or offsets[-1] > MAX_TOKENS or offsets != sorted(offsets):
            check_offsets(torch.tensor(offsets, device="cpu"), MAX_TOKENS)
        return offsets

    def _learn_sizes(self) -> "Packing":
        offsets = self.host_offsets
        before = itertools.repeat(0) if self.groups is None else self.groups[:, 1].tolist()
        self._total = offsets[-1]
        self._longest = max(map(operator.add, differences(offsets), before), default=0)
        return self

    def _check_fits(self, shape: tuple[int, ...]) -> None:
        if self.starts is None:
            if not self._knows_offsets():
                check_offsets(self.cu_seqlens, shape[0])
            elif self.host_offsets[-1] > shape[0]:
                raise ValueError(f"cu_seqlens ends at {self.host_offsets[-1]}, past the tensor's {shape[0]} tokens")
            return
        if self.block_table is None and _is_readable(self.starts) and self._knows_offsets():
            starts = self.starts.tolist()
            last = max(map(operator.add, starts, differences(self.host_offsets)), default=0)
            if min(starts, default=0) >= 0 and last <= shape[1]:
                return
        table, ends = self.block_table, self.starts + self.lengths.long()
        capacity = shape[1] * (1 if table is None else table.shape[1])
        fits = (self.starts >= 0) & (ends <= capacity)
        require(fits, f"starts must not be negative, and starts + lengths at most the cache's {capacity}", ends)
        if table is not None:
            page_starts = torch.arange(table.shape[1], device=self.device) * shape[1]
            unused = (page_starts >= ends[:, None]) | (page_starts + shape[1] <= self.starts[:, None])
            require(unused | ((table >= 0) & (table < shape[0])), f"block_table must be below {shape[0]} pages", table)

    def _copy(self, device: torch.device) -> "Packing":
        def move(tensor: Any) -> Any:
            return None if tensor is None else tensor.to(device, non_blocking=device.type != "cpu")

        if (cu_seqlens := move(self.cu_seqlens)) is self.cu_seqlens:
            return self
        copy = Packing(_versioned(cu_seqlens), move(self.groups), move(self.starts), move(self.block_table))
        copy._total, copy._longest, copy._responses = self._total, self._longest, move(self._responses)
        if self._mask_maps is not None:
            copy._mask_maps = move(self._mask_maps[0]), move(self._mask_maps[1])
        if not torch.compiler.is_compiling() and "host_offsets" in self._cache:
            copy._cache["host_offsets"] = self._cache["host_offsets"]
        return copy

    def _locate(self, total: int) -> tuple[Tensor, Tensor]:
        """Each token's sequence (`count` past the last one) and its index there."""
        tokens = torch.arange(total, device=self.device)
        offsets = self.cu_seqlens.long()
        sequence = torch.searchsorted(offsets, tokens, right=True) - 1
        return sequence, tokens - offsets[sequence]

    def _previous(self) -> Tensor:
        total = self.total
        sequence, index = self._locate(total)
        before = torch.arange(total, device=self.device) - 1
        if self.groups is not None:
            prompt_end = F.pad(self.groups[:, :2].sum(1), (0, 1))[sequence]
            before = torch.where(index == 0, prompt_end - 1, before)
        return torch.where(self.positions(total) > 0, before, -1)

    def _right_padded(self, width: int) -> tuple[Tensor, Tensor]:
        column = torch.arange(width, device=self.device)
        starts, lengths = self.cu_seqlens[:-1, None], self.lengths[:, None]
        sequence, index = self._locate(self.total)
        if self.groups is None:
            require(lengths <= width, "the padded length must be at least the longest sequence", lengths)
            return sequence * width + index, torch.where(column < lengths, starts + column, -1)
        is_response = self.groups[:, 0] >= 0
        prompt_starts, prompts = self.groups[:, :1], self.groups[:, 1:2]
        ends = prompts + lengths
        require(ends <= width, "the padded length must be at least the longest prompt plus response", ends)
        slots = torch.where(column < prompts, prompt_starts + column, starts + column - prompts)
        row = is_response.cumsum(0) - is_response.long()
        return row[sequence] * width + self.position_ids, torch.where(column < ends, slots, -1)[self._responses]


def _traced_size(value: Tensor) -> int:
    size = value.item()
    torch._check(size >= 0)
    return size  # type: ignore[return-value]
