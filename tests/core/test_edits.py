"""A result agrees with the values that its packing shows, however those were written."""

import pickle
from pathlib import Path

import pytest
import torch

import anyattn as aa
from tests.harness import DEVICE, inputs

Packing = aa.Packing
OLD, NEW = [0, 4, 10], [0, 7, 10]
WRITERS = {
    "copy_": lambda x, values: x.copy_(torch.tensor(values)),
    "data": lambda x, values: x.data.copy_(torch.tensor(values)),
    "numpy": lambda x, values: x.numpy().__setitem__(..., values),
}


def ints(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def results(tensors, packing):
    out = aa.attention(*tensors, packing=packing, causal=True)
    return out, aa.pad(out, packing), packing.position_ids.cpu(), packing.max_length


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("target", ["given", "shown early", "shown late"])
def test_rewritten_offsets(writer, target, inference):
    tensors = inputs(DEVICE, (10,))
    with torch.inference_mode(inference):
        packing = Packing.from_cu_seqlens(given := ints(OLD))
        written = packing.cu_seqlens if target == "shown early" else given
        results(tensors, packing)
        WRITERS[writer](packing.cu_seqlens if target == "shown late" else written, NEW)
        got = results(tensors, packing)
    assert packing.cu_seqlens.tolist() == (OLD if target == "given" else NEW)
    torch.testing.assert_close(got, results(tensors, Packing.from_cu_seqlens(packing.cu_seqlens.tolist())))


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("part, values", [("starts", [2, 1]), ("block_table", [[1, 2], [3, 0]])])
def test_a_rewritten_cache(writer, part, values):
    q, k, v = inputs(DEVICE, (2, 1), (4, 4))
    given = {"starts": ints([0, 0]), "block_table": ints([[0, 1], [2, 3]])}
    packing = Packing.from_cache([5, 3], **given)
    before = aa.attention(q, k, v, kv_packing=packing)
    WRITERS[writer](given[part], values)
    torch.testing.assert_close(aa.attention(q, k, v, kv_packing=packing), before)
    WRITERS[writer](getattr(packing, part), values)
    after = aa.attention(q, k, v, kv_packing=packing)
    torch.testing.assert_close(after, aa.attention(q, k, v, kv_packing=Packing.from_cache([5, 3], **given)))
    assert not torch.equal(before, after)


def test_a_backward_follows_its_forward_past_an_edit_that_torch_does_not_count():
    tensors = [x.requires_grad_() for x in inputs(DEVICE, (10,))]
    edited, kept = Packing.from_cu_seqlens(OLD), Packing.from_cu_seqlens(OLD)
    outs = [aa.attention(*tensors, packing=packing) for packing in (edited, kept)]
    WRITERS["data"](edited.cu_seqlens, NEW)
    torch.testing.assert_close(*[torch.autograd.grad(out.sum(), tensors) for out in outs])


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_a_compiled_backward_follows_its_forward_past_such_an_edit(compiler):
    tensors = [torch.randn(10, 2, 8, requires_grad=True) for _ in range(3)]
    packing = Packing.from_cu_seqlens(OLD)

    def two_layers(q, k, v):
        return aa.attention(aa.attention(q, k, v, packing=packing), k, v, packing=packing)

    expected = torch.autograd.grad(two_layers(*tensors).sum(), tensors)
    out = torch.compile(two_layers, fullgraph=True, backend=compiler)(*tensors)
    packing.cu_seqlens.data.copy_(torch.tensor(NEW))
    torch.testing.assert_close(torch.autograd.grad(out.sum(), tensors), expected)


def test_a_compiled_graph_does_not_drop_the_tokens_that_an_edit_adds():
    packing, x = Packing.from_lengths([6, 2]), torch.randn(2, 8, 3)
    unpad = torch.compile(aa.unpad, fullgraph=True, backend="eager")
    assert len(unpad(x, packing)) == 8
    packing.cu_seqlens.copy_(ints(OLD))
    with pytest.raises(RuntimeError, match="edited past the total"):
        unpad(x, packing)


def test_indices_rewritten_after_unpad_input():
    x = torch.randn(1, 4, 3, device=DEVICE)
    tokens, indices, *_ = aa.unpad_input(x, torch.tensor([[1, 1, 0, 0]]))
    WRITERS["data"](indices, [2, 3])
    assert torch.equal(aa.pad_input(tokens, indices, 1, 4), torch.cat([0 * x[:, :2], x[:, :2]], 1))


def test_packings_pickled_by_the_first_release_load_whole():
    mask = torch.tensor([[0, 1, 1, 0], [1, 0, 0, 1]])
    built = {
        "mask": Packing.from_mask(mask),
        "capacity": Packing.from_mask(mask, capacity=6),
        "lengths": Packing.from_lengths([3, 0, 2]),
        "groups": Packing.from_groups([2, 1], [[1, 2], [1]]),
        "paged": Packing.from_cache([5, 2], starts=[1, 0], block_table=[[2, 0], [1, -1]]),
    }

    def everything(name, packing):
        torch.manual_seed(0)
        shown = packing.cu_seqlens, packing.starts, packing.block_table, packing.total, packing.max_length
        if name == "paged":
            return *shown, aa.attention(*inputs(DEVICE, (2, 1), (3, 4)), kv_packing=packing)
        out = aa.attention(*inputs(DEVICE, (packing.total,)), packing=packing, causal=True)
        return *shown, packing.position_ids, packing.previous, packing.indices, out, aa.pad(out, packing)

    for name, loaded in pickle.loads((Path(__file__).parent / "released" / "packings.pickle").read_bytes()).items():
        torch.testing.assert_close(everything(name, loaded), everything(name, built.pop(name)), atol=0, rtol=0)
    assert not built


def busy():
    """Keeps the current stream from starting anything new for a while."""
    torch.cuda._sleep(2 * 10**8)


@pytest.mark.gpu
def test_a_pinned_buffer_can_be_reused_at_once():
    tensors, buffer = inputs(DEVICE, (10,)), ints(OLD).pin_memory()
    expected = aa.attention(*tensors, packing=Packing.from_cu_seqlens(OLD))
    busy()
    out = aa.attention(*tensors, packing=Packing.from_cu_seqlens(buffer))
    buffer.copy_(ints(NEW))
    assert torch.equal(out, expected)


@pytest.mark.gpu
def test_a_second_stream_does_not_read_the_first_ones_copy():
    tensors, packing = inputs(DEVICE, (10,)), Packing.from_cu_seqlens(OLD)
    expected = aa.attention(*tensors, packing=Packing.from_cu_seqlens(OLD))
    torch.cuda.synchronize()
    busy()
    aa.attention(*tensors, packing=packing)
    with torch.cuda.stream(torch.cuda.Stream()):
        out = aa.attention(*tensors, packing=packing)
    torch.cuda.synchronize()
    assert torch.equal(out, expected)


@pytest.mark.gpu
def test_offsets_on_the_device_are_copied_and_the_copy_is_followed():
    tensors, given = inputs(DEVICE, (10,)), ints(OLD, DEVICE)
    packing = Packing.from_cu_seqlens(given)
    before = results(tensors, packing)
    WRITERS["data"](given, NEW)
    torch.testing.assert_close(results(tensors, packing), before)
    assert packing.cu_seqlens.tolist() == OLD
    packing.cu_seqlens.copy_(given)
    torch.testing.assert_close(results(tensors, packing), results(tensors, Packing.from_cu_seqlens(NEW)))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_graph_follows_a_packing_that_was_built_on_the_host():
    tensors, packing, held = inputs(DEVICE, (10,)), Packing.from_cu_seqlens(OLD), Packing.from_cu_seqlens(OLD)
    for one in (packing, held):
        aa.attention(*tensors, packing=one)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = aa.attention(*tensors, packing=packing)
    packing.cu_seqlens.copy_(ints(NEW))
    graph.replay()
    torch.testing.assert_close(out, aa.attention(*tensors, packing=Packing.from_cu_seqlens(NEW)))
    assert held.cu_seqlens.is_cpu  # whoever has this tensor could write to it, and no replay would see that
    with (
        pytest.raises(RuntimeError, match="cannot follow a packing on the host"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        aa.attention(*tensors, packing=held)
