"""Where the sequences of a batch lie along a packed token axis."""

import itertools
import operator
import weakref
from array import array
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from anyattn.compat.modes import eager_stream, is_capturing, is_eager, is_transformed
from anyattn.compat.tensors import as_list, check_size, version
from anyattn.core import positions, trees
from anyattn.core.edits import RequireSame, Watch, require_same
from anyattn.core.integers import MAX_TOKENS, Integers, as_int, as_integers, as_tensor, on_host, require
from anyattn.core.offsets import (
    check_cache,
    check_mask,
    check_offsets,
    differences,
    graph_rule,
    mask_maps,
    moved,
    narrowed,
    per_row,
    places_of,
    ranks_of,
    running_offsets,
)

_Value = TypeVar("_Value")
_Parts = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]
_PART_NAMES = "cu_seqlens", "groups", "starts", "block_table"


def _is_readable(values: Tensor) -> bool:
    return on_host(values) and is_eager()


def _own(tensor: Tensor, copy: bool = False) -> Tensor:
    """A tensor of ours whose edits torch counts, which it does not for one made in inference mode."""
    if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
        return tensor.clone() if copy else tensor
    with torch.inference_mode(False):
        return tensor.clone()


class Packing:
    """The sequences of one batch, laid end to end on a token axis `[T, ...]`.

    Build one per batch with a `from_*` method and give it to every layer, so that they share what is derived from it.
    It owns a copy of what it was built from, and follows edits of the tensors that it shows.
    """

    _derived: dict[Hashable, Any]
    _host_offsets: list[int] | None
    _total: int | None  # these two are kept apart, where a compiled graph can read them
    _longest: int | None
    _root_offsets: list[int] | None  # of a copy of a tree that was on the host
    is_lasting = True  # a batch's calls share it, so a sync to read it would be paid once
    knows_lengths = False  # a plan may depend on them: true only of a snapshot
    _sorted: tuple[int, ...] | None = None

    def __init__(
        self,
        cu_seqlens: Tensor,
        groups: Tensor | None = None,
        starts: Tensor | None = None,
        block_table: Tensor | None = None,
    ) -> None:
        """Shares these int32 tensors with the caller."""
        self.parts: _Parts = cu_seqlens, groups, starts, block_table  # for our own code, which only reads them
        self._mask_maps: tuple[Tensor, Tensor] | None = None
        self._leaves: Tensor | None = None  # of a tree
        self._shown = True  # someone else can reach the parts, so each use looks for edits
        self._watch: Watch | None = None
        self._forget()

    @classmethod
    def _owning(cls, cu_seqlens: Tensor, *others: Tensor | None) -> "Packing":
        """From new tensors. Those that a CUDA graph writes change with each replay."""
        packing = cls(_own(cu_seqlens), *[None if x is None else _own(x) for x in others])
        packing._shown = is_capturing(cu_seqlens.device)
        return packing

    @classmethod
    def from_mask(cls, mask: Tensor, capacity: int | None = None) -> "Packing":
        """mask: `[B, S]`, non-zero at real tokens. `[[0, 1, 1], [1, 0, 0]]` keeps flat rows 1, 2 and 3.

        A device mask costs one sync, to learn `T`. With `capacity`, `T` is that number and there is none.
        """
        mask = as_tensor("mask", mask)
        if mask.dim() != 2:
            raise ValueError(f"mask must be [batch, length], got shape {tuple(mask.shape)}")
        if mask.numel() > MAX_TOKENS:
            raise ValueError(f"mask has {mask.numel()} positions; the limit is {MAX_TOKENS}")
        if capacity is None and mask.numel() > 0 and is_eager() and type(mask) is Tensor:
            return cls.from_maps(*mask_maps(mask))
        check_mask(mask)
        keep = mask.bool()
        offsets = running_offsets(keep.sum(1, dtype=torch.int32), torch.int32)
        packing = cls._owning(offsets)
        if capacity is None:
            size = packing.total
        else:
            size, total = as_int("capacity", capacity), offsets[-1]
            require(total <= size, "the number of tokens that mask keeps must not exceed capacity", total)
        slots = ranks_of(keep.flatten())
        packing._mask_maps = places_of(slots, size, -1), slots.view(keep.shape)
        return packing

    @classmethod
    def from_lengths(cls, lengths: Integers) -> "Packing":
        """lengths: `[sequences]`."""
        listed: Any = lengths
        if not (is_eager() and type(listed) is list and {*map(type, listed)} == {int}):
            lengths = as_integers("lengths", lengths)
            listed = lengths.tolist() if _is_readable(lengths) else None
        if listed is not None:
            offsets = [0, *itertools.accumulate(listed)]
            if min(listed, default=0) >= 0 and offsets[-1] <= MAX_TOKENS:
                return cls._from_host(offsets, listed)
        if on_host(lengths := as_integers("lengths", lengths)):
            require((lengths >= 0) & (lengths <= MAX_TOKENS), f"lengths must be from 0 to {MAX_TOKENS}", lengths)
            return cls.from_cu_seqlens(running_offsets(lengths))
        # The offsets are checked at first use. A sum that passes the limit shows there before it can wrap around.
        bounded = lengths if lengths.dtype == torch.int32 else lengths.clamp(-1, MAX_TOKENS + 1)
        return cls._owning(running_offsets(bounded, torch.int32))

    @classmethod
    def from_cu_seqlens(cls, cu_seqlens: Integers) -> "Packing":
        """cu_seqlens: `[sequences + 1]`, rising from 0. Tokens past its end belong to no sequence."""
        cu_seqlens = as_integers("cu_seqlens", cu_seqlens)
        if cu_seqlens.shape[0] == 0:
            raise ValueError("cu_seqlens must start at 0, got an empty list")
        packing = cls._owning(narrowed(cu_seqlens))
        return packing._learn_sizes() if on_host(cu_seqlens) else packing

    @classmethod
    def from_position_ids(cls, position_ids: Integers, max_sequences: int | None = None) -> "Packing":
        """position_ids: `[T]` or `[B, S]`. A sequence starts at each row, and wherever the step is not +1.

        Device ids cost one sync, to count the sequences. With `max_sequences` there is none.
        """
        ids = as_integers("position_ids", position_ids, (1, 2))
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
        lengths: list[int] = []
        parents: list[int] = []
        for prompt, group in zip(prompts, responses):
            parents += [-1, *[len(lengths)] * len(group)]
            lengths += [prompt, *group]
        packing = cls.from_tree(lengths, parents)
        return packing.to(prompt_lengths.device) if isinstance(prompt_lengths, Tensor) else packing

    @classmethod
    def from_tree(cls, lengths: Integers, parents: Integers) -> "Packing":
        """Segments in depth-first order; a root's parent is -1. A token sees its ancestors and, causally, its segment.

        Position ids, `previous`, windows and ALiBi follow each path, and `pad` gives a row for each leaf.
        """
        listed = as_integers("lengths", lengths).tolist()
        offsets = cls.from_lengths(listed).parts[0]
        rows, leaves = trees.segment_table(listed, as_integers("parents", parents).tolist())
        packing = cls._owning(offsets, torch.tensor(rows, dtype=torch.int32, device="cpu").view(-1, 3))
        packing._leaves = torch.tensor(leaves, dtype=torch.int64, device="cpu")
        packing._learn_sizes()
        return packing.to(lengths.device) if isinstance(lengths, Tensor) else packing

    @classmethod
    def from_shared_prefixes(
        cls, input_ids: Integers, attention_mask: Tensor | None = None, position_ids: Integers | None = None
    ) -> "Packing":
        """The tree in which rows that begin alike hold that beginning once. `pad` and `unpad` map it to the rows.

        input_ids: `[B, S]`, or `[B, S, n]` where more than the id decides a token's state. attention_mask: `[B, S]`.
        position_ids: `[B or 1, S]` or `[n, B, S]`; they too must be equal. Device input costs one sync.
        """
        found = trees.find_shared_prefixes(input_ids, attention_mask, position_ids)
        packing = cls.from_tree(found.lengths, found.parents)
        packing._mask_maps = found.indices, found.slots
        return packing.to(input_ids.device) if isinstance(input_ids, Tensor) else packing

    @classmethod
    def from_cache(
        cls, lengths: Integers, *, starts: Integers | None = None, block_table: Integers | None = None
    ) -> "Packing":
        """A `kv_packing` for keys and values `[B, capacity, Hk, D]`: row `b` holds `lengths[b]` from `starts[b]`.

        With `block_table` (`[B, pages per row]`) they are `[pages, page size, Hk, D]`, and position `j` of row `b` is
        at `[block_table[b, j // page size], j % page size]`.
        """
        packing = cls.from_lengths(lengths)
        offsets = packing.parts[0]
        if block_table is not None:
            block_table = as_integers("block_table", block_table, (2,))
            offsets = offsets if block_table.is_cpu else moved(offsets, block_table.device)
            block_table = per_row("block_table", block_table, 2, offsets)
        starts = offsets.new_zeros(packing.count) if starts is None else per_row("starts", starts, 1, offsets)
        cache = cls._owning(offsets, None, starts, block_table)
        cache._host_offsets, cache._total, cache._longest = packing._host_offsets, packing._total, packing._longest
        return cache

    @classmethod
    def from_maps(cls, indices: Tensor, slots: Tensor, offsets: Tensor, listed: list[int] | None = None) -> "Packing":
        """For our own code: from the two `padded_maps`, and new offsets, which the host may know. It checks nothing."""
        packing = cls._owning(offsets)
        packing._mask_maps, packing._host_offsets = (indices, slots), listed
        packing._longest = None if listed is None else max(differences(listed), default=0)
        return packing

    @classmethod
    def _from_host(cls, offsets: list[int], lengths: Iterable[int]) -> "Packing":
        """From valid offsets. A few numbers cost less in Python than in torch."""
        packing = cls._owning(torch.frombuffer(array("i", offsets), dtype=torch.int32))
        packing._host_offsets, packing._total, packing._longest = offsets, offsets[-1], max(lengths, default=0)
        return packing

    @property
    def cu_seqlens(self) -> Tensor:
        """int32 `[sequences + 1]`; sequence `s` holds tokens `cu_seqlens[s]` to `cu_seqlens[s + 1]`."""
        return self._show(0)

    @property
    def groups(self) -> Tensor | None:
        """For a tree, whose sequences are its segments, int32 `[sequences, 3]`.

        A row has the start and length of the prefix before its segment (-1 and 0 for a root), and how many tokens, from
        the segment's start, see it. A prefix in several pieces counts as lying in one, which ends where it does.
        """
        return self._show(1)

    @property
    def starts(self) -> Tensor | None:
        """For a cache, as `from_cache` describes it."""
        return self._show(2)

    @property
    def block_table(self) -> Tensor | None:
        """For a paged cache, as `from_cache` describes it."""
        return self._show(3)

    @property
    def layout(self) -> str:
        """One of packed, groups, cache and paged."""
        _, groups, starts, table = self.parts
        if starts is None:
            return "packed" if groups is None else "groups"
        return "cache" if table is None else "paged"

    @property
    def device(self) -> torch.device:
        """Where the offsets are. `attention` moves them to its tensors' device, once."""
        return self.parts[0].device

    @property
    def count(self) -> int:
        """The number of sequences, empty ones included."""
        return self.parts[0].shape[0] - 1

    @property
    def lengths(self) -> Tensor:
        """int32 `[sequences]`."""
        return self.parts[0].diff()

    @property
    def host_offsets(self) -> list[int]:
        """`cu_seqlens` as a list. It may cost one sync, once."""
        self._follow_edits()
        if self._host_offsets is None:
            offsets = as_list(self.parts[0])
            if offsets[0] != 0 or offsets[-1] > MAX_TOKENS or offsets != sorted(offsets):
                check_offsets(torch.tensor(offsets, device="cpu"), MAX_TOKENS)
            self._host_offsets = offsets
        return self._host_offsets

    def sorted_lengths(self) -> tuple[int, ...] | None:
        """`lengths` in rising order, if a plan may depend on them."""
        if self._sorted is None and self.knows_lengths:
            self._sorted = tuple(sorted(differences(self.host_offsets)))
        return self._sorted

    def as_ranges(self, total: int) -> tuple["Packing", Tensor, Tensor]:
        """A tree as backends see it: a sequence for each root, `Call.ranges` and `Call.positions`. It needs no sync."""

        def build() -> tuple[Packing, Tensor, Tensor]:
            offsets, groups, _, _ = self.parts
            assert groups is not None
            return self._roots(trees.root_offsets(offsets, groups)), *trees.ranges_and_positions(offsets, groups, total)

        return self.cached(("ranges", total), build)

    @property
    def total(self) -> int:
        """`T`: the tokens in all sequences, or the capacity. It may cost one sync, once."""
        if self._mask_maps is not None:
            return self._mask_maps[0].shape[0]
        if torch.compiler.is_compiling():
            if self._total is not None and self._shown:
                require(self.parts[0][-1] <= self._total, "cu_seqlens was edited past the total that the graph has")
            return _traced_size(self.parts[0][-1]) if self._total is None else self._total
        self._follow_edits()
        return self.host_offsets[-1] if self._total is None else self._total

    @property
    def max_length(self) -> int:
        """The longest sequence; in a tree, the longest path. It may cost one sync, once."""
        if torch.compiler.is_compiling():
            return _traced_size(F.pad(self.lengths, (0, 1)).max()) if self._longest is None else self._longest
        self._follow_edits()
        return (self._learn_sizes() if self._longest is None else self)._longest or 0

    @property
    def position_ids(self) -> Tensor:
        """int64 `[T]`: each token's position in its sequence, and 0 outside every sequence."""
        return self.positions(self.total)

    @property
    def previous(self) -> Tensor:
        """int64 `[T]`: the token whose logits predict each token, or -1."""
        return self.cached("previous", lambda: positions.previous(self.parts[0], self.parts[1], self.total))

    @property
    def indices(self) -> Tensor:
        """int64 `[T]`: each token's place in the flattened padded batch, or -1 for unused capacity."""
        return self.padded_maps()[0]

    def positions(self, total: int) -> Tensor:
        """`position_ids` for a token axis of `total`, with no sync."""
        return self.cached(("positions", total), lambda: positions.position_ids(self.parts[0], self.parts[1], total))

    def padded_maps(self, width: int | None = None) -> tuple[Tensor, Tensor]:
        """`indices` `[T]`, and the token at each padded position `[rows, width]`; both int64, -1 where there is none.

        A mask fixes the width; otherwise it defaults to `max_length`. In a tree a token fills a place in the
        row of each leaf below it, and `indices` names the first.
        """
        if self._mask_maps is not None:
            return self._mask_maps
        if self.parts[2] is not None:
            raise ValueError("packing comes from from_cache, so it is only a kv_packing and has no padded form")
        size = self.max_length if width is None else width
        return self.cached(("padded_maps", size), lambda: self._right_padded(size))

    def to(self, device: torch.device | str | int) -> "Packing":
        """The same packing on `device`. The copy is made once."""
        device = torch.device(device)
        if device.type == self.device.type and device.index in (None, self.device.index):
            return self
        if self.parts[0].is_cpu and is_capturing(device):
            self._move_for_graph(device)
            return self
        copy = self.cached(("to", device), lambda: self._copy(Packing, device), device)
        return self._copy(Packing, device) if not torch.compiler.is_compiling() and copy._shown else copy

    def snapshot(self, device: torch.device, require: RequireSame = require_same) -> "Packing":
        """What a call on `device` runs on: a copy that nothing edits, shared until this packing is edited.

        `require` is how a device asserts that two tensors are equal.
        """
        if self._shown or version(self.parts[0]) != self._edits:
            self._follow_edits(require)
        stream = eager_stream(device)
        if (snapshot := self._derived.get((device, stream))) is not None:
            return snapshot
        if stream is None:
            return self._for_graph(device)
        snapshot = self._copy(Snapshot, device)
        if is_eager():
            self._derived[device, stream] = snapshot
        return snapshot

    def cached(self, key: Hashable, build: Callable[[], _Value], device: torch.device | None = None) -> _Value:
        """`build()`, run once for each stream of `device`, by default the packing's own.

        Traced and captured graphs build it again, since their offsets change.
        """
        if torch.compiler.is_compiling():
            return build()
        self._follow_edits()
        key = key, (stream := eager_stream(device or self.device))
        if key in self._derived:
            return self._derived[key]
        value = build()
        if stream is not None and is_eager():
            self._derived[key] = value
        return value

    def check_fits(self, shape: tuple[int, ...]) -> None:
        """Checks the offsets against a tensor's token axes: `(T,)`, or a cache's `(rows, capacity)`."""
        self.cached(shape, lambda: self._check_fits(shape))

    def __repr__(self) -> str:
        kind = {"packed": "sequences", "paged": "cache"}.get(self.layout, self.layout)
        return f"Packing({kind}, count={self.count}, device={self.device})"

    def __getstate__(self) -> dict[str, Any]:
        self._follow_edits()
        known = {name: getattr(self, name) for name in ("_mask_maps", "_total", "_longest")}
        cache = {} if self._host_offsets is None else {"host_offsets": self._host_offsets}
        return dict(zip(_PART_NAMES, self.parts), **known, _responses=self._leaves, _cache=cache)

    def __setstate__(self, state: dict[str, Any]) -> None:
        Packing.__init__(self, *[None if state[name] is None else _own(state[name], True) for name in _PART_NAMES])  # type: ignore[arg-type]
        self._shown, self._mask_maps, self._leaves = False, state["_mask_maps"], state["_responses"]
        self._total, self._longest = state["_total"], state["_longest"]
        self._host_offsets = state["_cache"].get("host_offsets")

    def _show(self, part: int) -> Any:
        tensor = self.parts[part]
        if tensor is not None and not torch.compiler.is_compiling() and not self._shown:
            self._shown = True
            if self._derived or self._host_offsets is not None or self._total is not None:
                self._start_watching()
        return tensor

    def _start_watching(self) -> None:
        """Where no copy can be kept, every use counts as the first after an edit."""
        can_copy = is_eager() and type(self.parts[0]) is Tensor and not is_capturing(self.device)
        self._watch = Watch([x for x in self.parts if x is not None]) if can_copy else None

    def _follow_edits(self, require: RequireSame = require_same) -> None:
        if torch.compiler.is_compiling():
            return
        if self._watch is not None:
            edited = self._watch.was_edited(require)
        else:  # a compiled graph can edit what was never shown
            edited = version(self.parts[0]) != self._edits or (self._shown and not is_capturing(self.device))
        if edited:
            self._forget()
            if self._shown:
                self._start_watching()

    def _forget(self) -> None:
        self._edits = 0 if torch.compiler.is_compiling() else version(self.parts[0])
        self._derived, self._host_offsets, self._root_offsets, self._total, self._longest = {}, None, None, None, None

    def _learn_sizes(self) -> "Packing":
        offsets, groups = self.host_offsets, self.parts[1]
        before = itertools.repeat(0) if groups is None else groups[:, 1].tolist()
        self._total = offsets[-1]
        self._longest = max(map(operator.add, differences(offsets), before), default=0)
        return self

    def _check_fits(self, shape: tuple[int, ...]) -> None:
        offsets, _, starts, table = self.parts
        known = None if is_capturing(self.device) else self._host_offsets
        if starts is None:
            if known is None:
                check_offsets(offsets, shape[0])
            elif known[-1] > shape[0]:
                raise ValueError(f"cu_seqlens ends at {known[-1]}, past the tensor's {shape[0]} tokens")
            return
        if table is None and known is not None and _is_readable(starts):
            listed = starts.tolist()
            if (
                min(listed, default=0) >= 0
                and max(map(operator.add, listed, differences(known)), default=0) <= shape[1]
            ):
                return
        check_cache(offsets, starts, table, shape)

    def _copy(self, kind: type["Packing"], device: torch.device) -> "Packing":
        def there(x: Any) -> Any:
            return None if x is None else moved(x, device, not self._shown)

        if kind is Snapshot and on_host(self.parts[0]):
            self.host_offsets  # noqa: B018 (they cost nothing to read here, and a snapshot knows what its packing did)
        stays = device == self.device
        copy = kind._owning(*[x if x is None else x.clone() if stays else there(x) for x in self.parts])  # type: ignore[arg-type]
        copy._total, copy._longest, copy._leaves = self._total, self._longest, there(self._leaves)
        copy._host_offsets, copy._root_offsets = self._host_offsets, self._root_offsets
        if (groups := self.parts[1]) is not None and _is_readable(groups):
            copy._root_offsets = trees.root_offsets(self.parts[0], groups).unique_consecutive().tolist()
        if self._mask_maps is not None:
            copy._mask_maps = there(self._mask_maps[0]), there(self._mask_maps[1])
        if isinstance(copy, Snapshot):
            copy.seal(self.parts[0])
        return copy

    def _for_graph(self, device: torch.device) -> "Packing":
        """A graph reads the very tensors that this packing shows, at each replay. So they must be on its device."""
        if device != self.device:
            self._move_for_graph(device)
        live: Packing = Snapshot(*self.parts)
        live._total, live._longest, live._leaves = self._total, self._longest, self._leaves
        live._mask_maps = self._mask_maps
        return live

    def _move_for_graph(self, device: torch.device) -> None:
        """Takes over the copy that warming up made. Whoever holds a tensor that was shown would write to it in vain."""
        copies = [x for x in self._derived.values() if isinstance(x, Packing) and x.device.type == device.type]
        if self._shown or not copies:
            raise RuntimeError(graph_rule(device))
        copy = min(copies, key=lambda x: isinstance(x, Snapshot))  # one from `to` may be the caller's too
        self.parts, self._mask_maps, self._leaves = copy.parts, copy._mask_maps, copy._leaves
        self._derived, self._edits, self._shown = {}, version(copy.parts[0]), True

    def _right_padded(self, width: int) -> tuple[Tensor, Tensor]:
        offsets, groups, _, _ = self.parts
        if groups is None:
            return positions.row_maps(offsets, self.total, width)
        assert self._leaves is not None
        return positions.leaf_maps(offsets, groups, self._leaves, self.total, width)

    def _roots(self, offsets: Tensor) -> "Packing":
        return Packing._owning(offsets)


class Snapshot(Packing):
    """A packing as a backend sees it: on the call's device, used on one stream, and never edited.

    One that is built directly wraps a graph's tensors for a single call, and knows nothing of their values.
    """

    is_lasting = False

    _shown = False
    _mask_maps = _leaves = _watch = _host_offsets = _root_offsets = _total = _longest = None
    _source: tuple[Tensor, int | None] | None = None

    def __init__(self, cu_seqlens: Tensor, groups: Any = None, starts: Any = None, block_table: Any = None) -> None:
        self.parts, self._derived = (cu_seqlens, groups, starts, block_table), {}
        self.plans: dict[Hashable, Any] = {}  # of the calls on it
        self._tables: tuple[dict[Hashable, Tensor], ...] = {}, {}

    def seal(self, source: Tensor) -> None:
        """Ends the copying of a packing whose offsets are `source`."""
        self._shown, self._source = False, (source, version(source))
        self.is_lasting, self.knows_lengths = True, self._host_offsets is not None

    @property
    def form(self) -> Hashable:
        """All but its lengths that a plan may depend on."""
        table = self.parts[3]
        pages = None if table is None else table.shape
        return self.layout, self.count, pages, self.is_lasting

    def tables_with(self, queries: Packing | None) -> dict[Hashable, Tensor]:
        """Where to keep what is derived from these keys and those queries, for as long as both last."""
        if queries is None or queries is self:
            return self._tables[queries is None]
        by_queries: Any = self.cached("paired", weakref.WeakKeyDictionary)
        return by_queries.setdefault(queries, {})

    def is_outdated(self) -> bool:
        """Whether torch has counted an edit of the packing that it was taken from."""
        return self._source is not None and version(self._source[0]) != self._source[1]

    def snapshot(self, device: torch.device, require: RequireSame = require_same) -> Packing:
        if device == self.device:
            return self
        return self.cached(("snapshot", device), lambda: self._copy(Snapshot, device), device)

    def cached(self, key: Hashable, build: Callable[[], _Value], device: torch.device | None = None) -> _Value:
        if device is not None or torch.compiler.is_compiling():
            return super().cached(key, build, device)
        if key in self._derived:
            return self._derived[key]
        value = build()
        if not is_transformed() and not (self.is_lasting and is_capturing(self.device)):
            self._derived[key] = value
        return value

    def _roots(self, offsets: Tensor) -> Packing:
        """Where the host knows them, the empty sequences are left out."""
        if (known := self._root_offsets) is not None:
            offsets = moved(torch.tensor(known, dtype=torch.int32, device="cpu"), self.device, is_own=True)
        roots = Snapshot(_own(offsets))
        roots._host_offsets, roots._source = known, self._source
        roots.is_lasting, roots.knows_lengths = self.is_lasting, known is not None
        return roots

    def _show(self, part: int) -> Any:
        return self.parts[part]

    def _follow_edits(self, require: RequireSame = require_same) -> None:
        pass


def _traced_size(value: Tensor) -> int:
    size = value.item()
    check_size(size >= 0)
    return size  # type: ignore[return-value]
