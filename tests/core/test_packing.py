import contextlib
import itertools
import pickle
import random

import numpy as np
import pytest
import torch

import anyattn as aa
from tests.harness import DEVICE

Packing = aa.Packing


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float16], ids=str)
def test_from_mask(dtype):
    packing = Packing.from_mask(torch.tensor([[0, 1, 1, 0], [1, 0, 0, 1], [0, 0, 0, 0]], dtype=dtype, device=DEVICE))
    assert packing.cu_seqlens.dtype == torch.int32
    assert packing.cu_seqlens.tolist() == [0, 2, 4, 4]
    assert packing.indices.tolist() == [1, 2, 4, 7]
    assert packing.position_ids.tolist() == [0, 1, 0, 1]
    assert packing.previous.tolist() == [-1, 0, -1, 2]
    assert packing.max_length == 2


def test_capacity():
    mask = torch.tensor([[0, 1, 1], [1, 0, 0]])
    packing = Packing.from_mask(mask, capacity=np.int16(5))
    assert packing.indices.tolist() == [1, 2, 3, -1, -1]
    assert packing.position_ids.tolist() == [0, 1, 0, 0, 0]
    assert packing.previous.tolist() == [-1, 0, -1, -1, -1]
    with pytest.raises(ValueError, match="capacity"):
        Packing.from_mask(mask, capacity=2)


@pytest.mark.parametrize(
    "lengths",
    [[200, 100], (200, 100), np.array([200, 100], np.uint8), [np.int64(200), 100], torch.tensor([200, 100]).byte()],
    ids=lambda lengths: type(lengths).__name__,
)
def test_lengths_of_any_integer_type(lengths):
    assert Packing.from_lengths(lengths).cu_seqlens.tolist() == [0, 200, 300]


@pytest.mark.parametrize("seed", range(10))
def test_every_constructor_agrees(seed):
    rng = random.Random(seed)
    lengths = [rng.randint(1, 9) for _ in range(rng.randint(1, 6))]
    offsets, positions = [0, *itertools.accumulate(lengths)], [i for length in lengths for i in range(length)]
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    for packing in (
        Packing.from_mask(mask.to(DEVICE)),
        Packing.from_lengths(lengths),
        Packing.from_cu_seqlens(torch.tensor(offsets, device=DEVICE)),
        Packing.from_position_ids(torch.tensor(positions, device=DEVICE)),
    ):
        for copy in (packing, pickle.loads(pickle.dumps(packing)), packing.to(DEVICE)):
            assert copy.cu_seqlens.tolist() == offsets
            assert copy.position_ids.tolist() == positions
            assert copy.indices.tolist() == mask.flatten().nonzero()[:, 0].tolist()
            assert copy.max_length == max(lengths)


@pytest.mark.parametrize("shape", [(1, 1), (5, 1), (1, 9), (4, 7), (0, 3), (3, 0)], ids=str)
def test_host_constructors_agree_with_those_that_read_no_values(shape):
    """Ids that rise through a row's end still start a sequence there."""
    for _ in range(10):
        mask = torch.rand(shape[::-1]).T < 0.6
        read, blind = Packing.from_mask(mask), Packing.from_mask(mask, capacity=int(mask.sum()))
        assert all(map(torch.equal, (read.cu_seqlens, *read.padded_maps()), (blind.cu_seqlens, *blind.padded_maps())))
        ids = mask.flatten().cumsum(0).view(shape)
        read = Packing.from_position_ids(ids)
        blind = Packing.from_position_ids(ids, max_sequences=read.count)
        assert read.host_offsets == blind.host_offsets and read.max_length == blind.max_length and read.lengths.all()


def test_position_ids_start_a_sequence_at_each_row_and_each_jump():
    ids = torch.tensor([[0, 1, 5, 6], [7, 8, 8, 0]], dtype=torch.uint8)
    assert Packing.from_position_ids(ids).cu_seqlens.tolist() == [0, 2, 4, 6, 7, 8]
    assert Packing.from_position_ids(ids, max_sequences=7).cu_seqlens.tolist() == [0, 2, 4, 6, 7, 8, 8, 8]


def test_groups():
    packing = Packing.from_groups([2, 1], [[1, 2], [1]])
    assert packing.cu_seqlens.tolist() == [0, 2, 3, 5, 6, 7]
    assert packing.position_ids.tolist() == [0, 1, 2, 2, 3, 0, 1]
    assert packing.previous.tolist() == [-1, 0, 1, 1, 3, -1, 5]
    assert packing.max_length == 4
    assert packing.padded_maps()[1].tolist() == [[0, 1, 2, -1], [0, 1, 3, 4], [5, 6, -1, -1]]


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_offsets_edited_in_place_are_noticed(dtype, inference):
    with torch.inference_mode(inference):
        packing = Packing.from_cu_seqlens(torch.tensor([0, 2, 4], dtype=dtype, device=DEVICE))
        assert packing.position_ids.tolist() == [0, 1, 0, 1]
        packing.cu_seqlens[1] = 3
        assert (packing.position_ids.tolist(), packing.max_length) == ([0, 1, 2, 0], 3)


@pytest.mark.parametrize("edited", ["offsets", "slopes"])
@pytest.mark.parametrize("hooked", [False, True])  # autograd does not watch what passes through hooks
def test_an_edit_between_the_passes_is_an_error(edited, hooked):
    x, packing, slopes = torch.randn(4, 1, 8, requires_grad=True), Packing.from_lengths([2, 2]), torch.ones(1)
    with torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda x: x) if hooked else contextlib.nullcontext():
        out = aa.attention(x, x, x, packing=packing, alibi_slopes=slopes)
    (packing.cu_seqlens if edited == "offsets" else slopes)[-1] = 3
    with pytest.raises(RuntimeError, match="edited before its backward"):
        out.sum().backward()


@pytest.mark.parametrize(
    "build, error, message",
    [
        (lambda: Packing.from_cu_seqlens([0, 5, 3]), ValueError, r"cu_seqlens.*\[0, 5, 3\]"),
        (lambda: Packing.from_cu_seqlens([1, 5]), ValueError, "start at 0"),
        (lambda: Packing.from_cu_seqlens([]), ValueError, "start at 0"),
        (lambda: Packing.from_cu_seqlens([0, 2**32 + 1]), ValueError, "end within"),
        (lambda: Packing.from_cu_seqlens([0.0, 1.5]), TypeError, "integers"),
        (lambda: Packing.from_lengths([3, -1]), ValueError, "lengths"),
        (lambda: Packing.from_lengths([[3]]), ValueError, "rank 1"),
        (lambda: Packing.from_lengths("12"), TypeError, "lengths"),
        (lambda: Packing.from_mask(torch.ones(2, 1, 3)), ValueError, r"\[batch, length\]"),
        (lambda: Packing.from_mask(torch.tensor([[0, -1e9]])), ValueError, "additive"),
        (lambda: Packing.from_mask([[0, 0, -10000]]), ValueError, "additive"),
        (lambda: Packing.from_mask([[0, 0, -10000]], capacity=3), ValueError, "additive"),
        (lambda: Packing.from_position_ids([0, 0, 0], max_sequences=2), ValueError, "max_sequences"),
        (lambda: Packing.from_groups([1, 2], [[1]]), ValueError, "groups"),
        (lambda: Packing.from_groups([1], [[]]), ValueError, "at least one response"),
        (lambda: Packing.from_cache([1, 2], starts=[0]), ValueError, "starts has 1 rows"),
    ],
)
def test_bad_input(build, error, message):
    with pytest.raises(error, match=message):
        build()


@pytest.mark.parametrize("seed", range(8))
def test_device_constructors_agree_with_lists(seed, monkeypatch):
    monkeypatch.setattr("anyattn.core.packing._is_readable", lambda values: False)
    rng, dtype = random.Random(seed), (torch.int32, torch.int64)[seed % 2]
    lengths = [rng.randint(0, 7) for _ in range((1, 5, 2048, 2500)[seed // 2])] + [1]
    strided = torch.tensor(lengths, dtype=dtype, device=DEVICE).repeat_interleave(2)[::2]
    offsets = Packing.from_lengths(strided).cu_seqlens
    assert (offsets.dtype, offsets.tolist()) == (torch.int32, [0, *itertools.accumulate(lengths)])

    ids = [position + length % 3 for length in lengths for position in range(length)]
    for width in (len(ids), rng.randint(1, len(ids))):
        total = len(ids) // width * width
        starts = [at for at in range(total) if at % width == 0 or ids[at] != ids[at - 1] + 1]
        rows = torch.tensor(ids[:total], dtype=dtype, device=DEVICE).view(-1, width)
        packing = Packing.from_position_ids(rows.T.contiguous().T.squeeze(0))
        assert (packing.cu_seqlens.dtype, packing.total) == (torch.int32, total)
        assert packing.cu_seqlens.tolist() == [*starts, total]


@pytest.mark.parametrize("lengths", [[3, -1], [-1, 3], [2**30 + 1], [2**32], [2**30] * 5, [2**62] * 4], ids=str)
@pytest.mark.parametrize("build", [Packing.from_lengths, Packing.from_cache])
def test_bad_lengths_that_only_a_device_could_read_never_wrap(build, lengths, monkeypatch):
    monkeypatch.setattr("anyattn.core.packing.on_host", lambda values: False)
    packing = build(torch.tensor(lengths))
    with pytest.raises(ValueError, match=r"cu_seqlens must|must not be negative"):
        packing.check_fits((2**30,) if packing.layout == "packed" else (len(lengths), 2**30))


@pytest.mark.skipif(DEVICE.type != "cpu", reason="a failed assertion stops a device")
def test_a_negative_length_is_refused():
    with pytest.raises(ValueError, match="lengths must be from 0"):
        Packing.from_lengths(torch.tensor([3, -1]))


@pytest.mark.parametrize(
    "typed",
    [
        lambda x: list(x),
        lambda x: list(x.numpy()),
        lambda x: [[np.uint64(value) for value in row] for row in x.tolist()],
        lambda x: x.flip(1).numpy()[:, ::-1],
        lambda x: x.numpy().astype(">i4"),
        lambda x: np.broadcast_to(x.numpy(), x.shape),
        lambda x: x.tolist(),
    ],
    ids=["tensors", "arrays", "unsigned", "reversed", "big-endian", "read-only", "lists"],
)
@pytest.mark.parametrize("width", [0, 3])
def test_rows_in_any_form_give_the_same_packing(typed, width):
    ids, mask = torch.tensor([[4, 5, 6], [4, 5, 0]])[:, :width], torch.tensor([[1, 1, 1], [1, 1, 0]])[:, :width]
    for build, given in (
        (Packing.from_mask, [mask]),
        (Packing.from_position_ids, [ids]),
        (Packing.from_shared_prefixes, [ids, mask, ids]),
    ):
        assert build(*map(typed, given)).host_offsets == build(*given).host_offsets
    assert torch.equal(aa.RangeMask.from_blocks(typed(mask)).starts, aa.RangeMask.from_blocks(mask).starts)
