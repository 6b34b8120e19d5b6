"""The mask interface: the compact mask where that can say it, and otherwise a full one."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import masking_utils

from anyattn.backends.triton import backend as triton
from anyattn.compat.modes import is_transformed
from anyattn.compat.modules import in_context_parallel
from anyattn.core.integers import on_host, require
from anyattn.core.packing import Packing
from anyattn.core.range_mask import RangeMask
from anyattn.shims.transformers import ranges, stated
from anyattn.shims.transformers.calls import Call, running
from anyattn.shims.transformers.compact import Layout, encode
from anyattn.shims.transformers.documents import (
    as_packing,
    chunked,
    fitting_ids,
    has_gaps,
    restarts,
    same_document,
    within_rows,
)
from anyattn.shims.transformers.host import Host, must_not_sync
from anyattn.shims.transformers.pattern import Pattern, recognise
from anyattn.shims.transformers.watch import reads_mask

SHORT_ROW = 64  # up to this length, masking the padding costs less than moving the tokens
_LONG_REACH = 2**16  # a shorter window is kept even where it hides nothing, so that no length changes the kernel


class Mask:
    """What one mask means.

    Attributes:
        pattern: its band, aligned bottom-right; None for a function that must be evaluated.
        keep: bool `[B, Sk]`, False at padding; None if the model got no padding mask.
        starts: bool `[B, S]`, True where a document or a chunk begins; None if rows are whole.
        packing: the same documents over the flattened batch, if a packing can describe them.
        is_for_tree: the call's packing has shared prefixes, which no mask holds.
        decoder: a causal mask builder asked for it, so it is for self attention.
    """

    def __init__(self, request: dict[str, Any], shape: tuple[int, int, int], past: int | None, device: Any) -> None:
        self.request, self.shape, self.device = request, shape, torch.device(device)
        self.decoder = "allow_is_bidirectional_skip" not in request
        self.square = past == 0 and shape[1] == shape[2]
        self.keep: Tensor | None = None
        self.starts: Tensor | None = None
        self.packing: Packing | None = None
        self.is_for_tree = False
        self._ranges: ranges.Range | None = None
        padding, offset = request["attention_mask"], request["kv_offset"]
        self.usual = padding is None or (padding.dim() == 2 and padding.shape[0] == shape[0])
        if padding is not None and self.usual:
            keep = padding.bool()
            whole = keep.shape[1] == shape[2] and offset == 0
            self.keep = keep if whole else F.pad(keep[:, offset:], (0, shape[2] + offset - keep.shape[1]))
        self.pattern = recognise(request["mask_function"]) if self.usual and not request["use_vmap"] else None
        if self.pattern is not None and not self._fits(self.pattern, past):
            self.pattern = None

    def _fits(self, pattern: Pattern, past: int | None) -> bool:
        if pattern.documents or pattern.chunk is not None:
            return self.square and self.request["kv_offset"] == 0
        return (not pattern.causal and pattern.reach is None) or past == self.shape[2] - self.shape[1]

    @property
    def reach(self) -> int | None:
        reach = None if self.pattern is None else self.pattern.reach
        return None if reach is None or (reach >= _LONG_REACH and reach >= self.shape[2]) else reach

    def layout(self, host: Host, may_skip: bool) -> Layout | None:
        """None if only a full mask can say it. may_skip: padded queries need no result."""
        if self.pattern is None or (self.starts is not None and self.packing is None):
            found = self.ranges(host)
            return None if found is None else Layout(ranges=RangeMask(found[0][..., None], found[1][..., None]))
        causal, reach = self.pattern.causal, self.reach
        if self.packing is not None:
            return Layout(causal, reach, None, self.packing)
        if self.keep is None:
            return Layout(causal, reach)
        return Layout(causal, reach, self.keep[:, None, None], rows=self._rows(host) if may_skip else None)

    def _rows(self, host: Host) -> Packing | None:
        """The real tokens, if a language model's attention gains by moving them together.

        Our kernels skip hidden keys, and would have to compile twice if that depended on the length.
        """
        assert self.pattern is not None and self.keep is not None
        # A text encoder like CLIP's is causal, but its users read the states at the padding.
        generates = self.pattern.causal and hasattr(self.request.get("config"), "use_cache")
        if not (generates and self.square) or must_not_sync(self.keep) or triton.serves(self.device):
            return None
        if self.shape[1] <= SHORT_ROW:
            return None
        (keep,) = host.read(self.keep)
        widens_window = self.reach is not None and has_gaps(keep)
        return None if widens_window or keep.all() else Packing.from_mask(keep).to(self.device)

    def ranges(self, host: Host) -> ranges.Range | None:
        """For each key, the queries that see it: `[B, S]` twice. None if they may not be one range."""
        if self._ranges is not None or not self.square or not self.usual or self.is_for_tree:
            return self._ranges
        batch, length, _ = self.shape
        column = torch.arange(length, device=self.device)
        if must_not_sync(column):
            return None
        if self.pattern is not None:
            found = ranges.band(column, 0 if self.pattern.causal else self.reach, self.reach)
        elif (read := ranges.of_function(self.request["mask_function"], batch, length, self.device, host)) is None:
            return None
        else:
            found = read
        if (starts := self._starts_on_device()) is not None:
            found = ranges.both(found, ranges.runs(starts))
        first, end = [x.expand(batch, length) for x in found]
        self._ranges = first, end if self.keep is None else torch.where(self.keep, end, first)
        return self._ranges

    def _starts_on_device(self) -> Tensor | None:
        starts = self.starts
        if starts is None and self.packing is not None:
            starts = stated.starts(self.packing, self.shape[0], self.shape[1])
        return None if starts is None else starts.to(self.device, non_blocking=True)

    def visible(self) -> Tensor:
        """bool `[B, 1, Sq, Sk]`."""
        batch, q_length, kv_length = self.shape
        if self.pattern is None:
            changes = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
            padding = None if self.usual else self.request["attention_mask"]
            visible = masking_utils.sdpa_mask(**{**self.request, **changes, "attention_mask": padding})
        else:
            rows = torch.arange(kv_length - q_length, kv_length, device=self.device)
            behind = rows[:, None] - torch.arange(kv_length, device=self.device)
            visible = behind >= 0 if self.pattern.causal else torch.ones_like(behind, dtype=torch.bool)
            if self.pattern.reach is not None:
                visible = visible & (behind.abs() <= self.pattern.reach)
        if self.keep is not None:
            visible = visible & self.keep[:, None, None]
        if (starts := self._starts_on_device()) is not None:
            visible = visible & same_document(starts)
        return visible.expand(batch, 1, q_length, kv_length).contiguous()

    def additive(self) -> Tensor:
        """Eager's mask."""
        visible, dtype = self.visible(), self.request["dtype"]
        return torch.where(visible, visible.new_zeros((), dtype=dtype), torch.finfo(dtype).min)

    def find_documents(self, call: Call | None) -> None:
        """From the first that is given: a packing, offsets, or position ids."""
        (batch, length, _), pattern = self.shape, self.pattern or Pattern()
        arguments, ids, starts = {}, None, None
        if call is not None and call.tokens is not None and (self.decoder or call.reads_only_text()):
            arguments = call.arguments  # a mask that may be for cross attention takes no documents from them
            ids = fitting_ids(arguments.get("position_ids"), batch, length) if call.step.has_positions else None
        if call is not None and (packings := stated.packings(arguments, self.keep)) is not None:
            packing, ids = self._stated(call, *packings, ids), None
            if packing is not None and pattern.chunk is None and _all(call.step.host.read(self.keep)[0]):
                self.packing = packing
                return
            starts = None if packing is None else stated.starts(packing, batch, length)
        else:
            if call is not None and not call.step.has_offsets and (call.tokens is not None or pattern.documents):
                call.step.documents_used = True
            if pattern.documents:
                rows = torch.arange(batch, device=self.device)[:, None]
                columns = torch.arange(length, device=self.device)
                ids, starts = None, ~self.request["mask_function"](rows, 0, columns, (columns - 1).clamp(min=0))
            elif not self.decoder and self.keep is not None:
                ids = None  # a sentence pair may restart too, but has a mask
        if ids is None and starts is None and pattern.chunk is None:
            return
        if call is None or torch.compiler.is_compiling():
            self.starts, self.packing = self._from_flags(call, ids, starts, pattern.chunk)
            return
        if (key := (self.decoder, pattern.chunk, self.shape, self.keep is None)) not in call.packings:
            call.packings[key] = self._from_flags(call, ids, starts, pattern.chunk)
        self.starts, self.packing = call.packings[key]

    def _stated(self, call: Call, packing: Packing, kv_packing: Packing, ids: Tensor | None) -> Packing | None:
        """The caller's packing, if it lies over the flattened batch and a mask can hold it."""
        batch, length, _ = self.shape
        if packing.layout == "groups":  # only `attend` can apply it
            if self.pattern is not None and self.pattern.chunk is not None:
                raise ValueError(stated.TREE_RULE)
            stated.check_shared(packing, self.keep, ids, batch, length)
            self.keep, self.is_for_tree = None, True
            return None
        call.step.documents_used = True
        if call.arguments.get("packing") is not None and stated.is_padded(packing, batch, length):
            real = stated.real_tokens(packing, length, self.device)
            self.keep = real if self.keep is None else self.keep & real
            return None
        stated.check_end(packing, batch, length, self.decoder)
        stated.check_same(packing, kv_packing, batch, length)
        return packing

    def _from_flags(
        self, call: Call | None, ids: Tensor | None, starts: Tensor | None, chunk: int | None
    ) -> tuple[Tensor | None, Packing | None]:
        """`starts` and `packing`. The flags are read on the host if they can be; if not, nothing branches on them."""
        batch, length, _ = self.shape
        keep = self.keep
        if starts is None and ids is None:
            starts = torch.zeros((batch, length), dtype=torch.bool, device=self.device)
            starts = starts if call is None or must_not_sync(starts) else torch.zeros_like(starts, device="cpu")
        if call is not None:
            if keep is not None and call.batch is not None and call.batch.describes(self):
                keep = call.batch.keep  # it is on the host already
            keep, ids, starts = call.step.host.read(keep, ids, starts)
        found = starts if ids is None else restarts(ids, keep, batch, self.decoder)
        assert found is not None
        found = within_rows(found if keep is None else found.to(keep.device), keep)
        if call is not None and not is_transformed() and (refusal := stated.mixing_refusal(call)):
            require(~found, refusal)
        if chunk is not None:
            found = chunked(found, keep, chunk)
        elif keep is not None and _all(~found):
            return None, None
        return found, as_packing(found, keep)


def _all(flags: Tensor | None) -> bool:
    """Whether all are known to be True."""
    return flags is None or (on_host(flags) and not is_transformed() and bool(flags.all()))


def make_mask(
    batch_size: int,
    q_length: int | None = None,
    kv_length: int = 0,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Any = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    use_vmap: bool = False,
    **kwargs: Any,
) -> Tensor:
    """attention_mask: bool `[B, tokens so far]` or None -> a tensor of rank 4.

    It is never None for a mask that hides nothing, since `attend` would then have to trust the layer's `is_causal`.
    """
    request = {"batch_size": batch_size, "kv_length": kv_length, "kv_offset": kv_offset, "dtype": dtype, **kwargs}
    request.update({"mask_function": mask_function, "attention_mask": attention_mask, "use_vmap": use_vmap})
    if q_length is None:  # older transformers give the queries' places as a tensor, which would cost a sync to read
        q_length, device = kwargs["cache_position"].shape[0], kwargs["cache_position"].device
        past = 0 if q_length == kv_length and kv_offset == 0 else None
    else:
        request.update({"q_length": q_length, "q_offset": q_offset, "device": device})
        past = None if isinstance(q_offset, Tensor) or isinstance(kv_offset, Tensor) else q_offset - kv_offset
    mask, call = Mask(request, (batch_size, q_length, kv_length), past, device), running.call
    if in_context_parallel():  # a rank's position ids jump between the pieces of its shard
        mask.pattern = mask.pattern and Pattern(mask.pattern.causal, mask.pattern.reach, mask.pattern.chunk)
    elif mask.square and mask.usual:
        mask.find_documents(call)

    # Outside a forward, as when `generate` fills a static cache, nothing is known of the model that will get it.
    if call is None or is_transformed() or reads_mask(call):
        return mask.additive()
    traced = torch.compiler.is_compiling()
    unpadding = None if traced else call.step.unpadding
    if unpadding is not None and unpadding.needs_eagers(mask):
        return mask.additive()
    layout = mask.layout(call.step.host, may_skip=unpadding is None)
    if layout is not None and call.step.host_bound and layout.keys is not None and layout.reach is None:
        layout = layout._replace(host_bound=mask.square or not layout.causal)
    made = mask.visible() if layout is None else encode(layout, mask.device)
    if not traced and call.step.watch is not None:
        call.step.watch.follow(made, call.model, mask.additive)
    if unpadding is not None:
        unpadding.note(made, mask)
    return made
