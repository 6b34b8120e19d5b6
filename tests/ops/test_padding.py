"""pad, unpad and the bert_padding functions, against boolean indexing."""

import gc
import pickle
import random
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import anyattn as aa
from anyattn.platforms import selection
from anyattn.shims import verl
from anyattn.shims.flash_attn import bert_padding
from tests.harness import DEVICE
from tests.paths import both_paths  # noqa: F401

on_both_paths = pytest.mark.usefixtures("both_paths")
MASK = [[0, 1, 1, 1], [1, 0, 1, 0], [0, 0, 0, 0]]


def mask():
    return torch.tensor(MASK, device=DEVICE)


def randn(*shape, **options):
    return torch.randn(*shape, device=DEVICE, **options)


def masked(x, keep):
    return torch.where(keep.bool().view(*keep.shape, *[1] * (x.dim() - 2)), x, 0)


def through_packing(x, keep):
    packing = aa.Packing.from_mask(keep)
    tokens = aa.unpad(x, packing)
    return tokens, aa.pad(tokens, packing)


def through_indices(x, keep):
    tokens, indices, *_ = aa.unpad_input(x, keep)
    return tokens, aa.pad_input(tokens, indices, *keep.shape)


def through_other_indices(x, keep):
    indices = keep.flatten().nonzero()[:, 0].int()
    tokens = aa.index_first_axis(x.flatten(0, 1), indices)
    return tokens, aa.pad_input(tokens, indices, *keep.shape)


ROUND_TRIPS = [through_packing, through_indices, through_other_indices]


@on_both_paths
@pytest.mark.parametrize("round_trip", ROUND_TRIPS)
@pytest.mark.parametrize("seed", range(12))
def test_random_masks_shapes_and_strides(round_trip, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    shape = (draw.randint(1, 5), draw.randint(1, 40), *draw.choice([(), (1,), (3,), (2, 8), (304,), (2, 0)]))
    order = draw.sample(range(len(shape)), len(shape))
    x = randn(*(shape[axis] for axis in order), draw.choice([1, 1, 2]))[..., 0].permute(*np.argsort(order))
    keep = (torch.rand(shape[:2], device=DEVICE) < draw.choice([0, 0.5, 0.5, 1])).to(
        draw.choice([torch.bool, torch.long])
    )
    x[~keep.bool()] = torch.nan
    tokens, back = round_trip(x.requires_grad_(), keep)
    assert torch.equal(tokens, x[keep.bool()])
    assert torch.equal(back, masked(x, keep))
    for grad in (torch.randn_like(x), randn(()).expand(shape)):
        assert torch.equal(torch.autograd.grad(back, x, grad, retain_graph=True)[0], masked(grad, keep))


@on_both_paths
@pytest.mark.parametrize("round_trip", ROUND_TRIPS)
@pytest.mark.parametrize("dtype", ["bool", "uint8", "uint16", "float8_e4m3fn", "bfloat16", "int64", "complex128"])
def test_every_dtype_keeps_its_bits(round_trip, dtype):
    dtype = getattr(torch, dtype)
    bits = torch.randint(0, 2 if dtype == torch.bool else 256, (3, 4, 16), dtype=torch.uint8, device=DEVICE)
    tokens, back = round_trip(bits.view(dtype), mask())
    assert tokens.dtype == back.dtype == dtype
    assert torch.equal(tokens.view(torch.uint8), bits[mask().bool()])
    assert torch.equal(back.view(torch.uint8), masked(bits, mask()))


@on_both_paths
def test_unaligned_views():
    for start in (0, 1, 0):
        x, keep = randn(97)[start : start + 96].view(3, 4, 8), mask().repeat(2, 1).bool()[3 * start :][:3]
        assert torch.equal(through_indices(x, keep)[1], masked(x, keep))


@on_both_paths
def test_lazily_conjugated_values():
    x = randn(3, 4, 2, dtype=torch.complex64).conj()
    assert torch.equal(through_packing(x, mask())[1], masked(x, mask()))


@on_both_paths
@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.uint8, torch.float32])
def test_what_unpad_input_returns(dtype):
    x, unused = randn(3, 4, 2), torch.tensor([[1, 0, 0, 0], [0, 0, 0, 0], [0, 1, 0, 0]])
    for extra, places, offsets, most in (
        (None, [1, 2, 3, 4, 6], [0, 3, 5, 5], 3),
        (unused, [0, 1, 2, 3, 4, 6, 9], [0, 4, 6, 7], 4),
    ):
        tokens, indices, cu_seqlens, longest, used = aa.unpad_input(x, mask().to(dtype), extra)
        assert (indices.tolist(), cu_seqlens.tolist(), longest, used.tolist()) == (places, offsets, most, [3, 2, 0])
        assert (indices.dtype, cu_seqlens.dtype, used.dtype, type(longest)) == (torch.int64, *[torch.int32] * 2, int)
        assert torch.equal(tokens, x.flatten(0, 1)[places])


@on_both_paths
@pytest.mark.parametrize("shape", [(2, 5000), (2100, 2), (0, 4), (3, 0)])
def test_long_many_and_no_rows(shape):
    keep, x = (torch.rand(shape[::-1], device=DEVICE) < 0.6).T, randn(shape)
    tokens, back = through_indices(x, keep)
    assert torch.equal(tokens, x[keep])
    assert torch.equal(back, masked(x, keep))


@pytest.mark.parametrize("round_trip", ROUND_TRIPS)
def test_tensors_too_large_for_the_shortcuts(round_trip):
    keep, x = torch.rand(4, 300, device=DEVICE) < 0.95, randn(4, 300, 4096)
    assert torch.equal(round_trip(x, keep)[1], masked(x, keep))


@on_both_paths
def test_capacity_is_zeros_and_reaches_nothing():
    packing, x = aa.Packing.from_mask(mask(), capacity=8), randn(3, 4, 3, requires_grad=True)
    tokens = aa.unpad(x, packing)
    assert torch.equal(tokens, torch.cat([x[mask().bool()], x.new_zeros(3, 3)]))
    spoiled = tokens + torch.tensor([0] * 5 + [torch.nan] * 3, device=DEVICE)[:, None]
    back = aa.pad(spoiled, packing)
    assert torch.equal(back, masked(x, mask()))
    assert torch.autograd.grad(back.sum(), spoiled)[0][:, 0].tolist() == [1] * 5 + [0] * 3


@on_both_paths
def test_offsets_pad_on_the_right_and_drop_spare_tokens():
    packing, x = aa.Packing.from_cu_seqlens([0, 1, 1, 4]), torch.arange(1.0, 7, device=DEVICE, requires_grad=True)
    padded = aa.pad(x, packing)
    assert padded.tolist() == [[1, 0, 0], [0, 0, 0], [2, 3, 4]]
    assert torch.autograd.grad(padded.sum(), x)[0].tolist() == [1, 1, 1, 1, 0, 0]
    assert aa.unpad(torch.arange(15, device=DEVICE).view(3, 5), packing).tolist() == [0, 10, 11, 12]


@on_both_paths
def test_groups_copy_the_prompt_and_add_up_its_gradient():
    packing, x = aa.Packing.from_groups([2, 1], [[1, 2], [0]]), torch.arange(1.0, 7, device=DEVICE, requires_grad=True)
    padded = aa.pad(x, packing)
    assert padded.tolist() == [[1, 2, 3, 0], [1, 2, 4, 5], [6, 0, 0, 0]]
    grad = torch.tensor([[1, 2, 3, torch.nan], [10, 20, 30, 40], [5, 6, 7, 8]], device=DEVICE)
    assert torch.autograd.grad(padded, x, grad)[0].tolist() == [11, 22, 3, 30, 40, 5]
    tokens = aa.unpad(padded, packing)
    assert torch.equal(tokens, x)
    assert torch.autograd.grad(tokens.sum(), padded)[0].tolist() == [[1, 1, 1, 0], [0, 0, 1, 1], [1, 0, 0, 0]]


def test_a_prompts_gradient_adds_up_in_float32():
    x = torch.ones(1, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    aa.pad(x, aa.Packing.from_groups([1], [[0] * 512])).sum().backward()
    assert x.grad.item() == 512


@pytest.mark.parametrize("case", ["packing", "indices", "other indices", "groups"])
def test_higher_derivatives_forward_mode_and_vmap(case):
    groups = aa.Packing.from_groups([2, 1], [[1, 2], [0]])
    function = {
        "packing": lambda x: through_packing(x, mask())[1].sin(),
        "indices": lambda x: through_indices(x, mask())[1].sin(),
        "other indices": lambda x: through_other_indices(x, mask())[1].sin(),
        "groups": lambda x: aa.pad(aa.unpad(x, groups).sin(), groups),
    }[case]
    x = randn(3, 4, 1, dtype=torch.float64, requires_grad=True)
    options = {"check_batched_grad": True, "nondet_tol": 1e-12}
    assert torch.autograd.gradcheck(function, x, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(function, x, check_fwd_over_rev=True, **options)
    batch = randn(2, 3, 4, 1)
    torch.testing.assert_close(torch.vmap(function)(batch), torch.stack([function(one) for one in batch]))
    torch.testing.assert_close(torch.func.jacrev(function)(x), torch.autograd.functional.jacobian(function, x))


@on_both_paths
@pytest.mark.parametrize("round_trip", ROUND_TRIPS)
def test_results_can_be_edited_in_place(round_trip):
    x = randn(3, 4, 2, requires_grad=True)
    tokens, back = round_trip(x, mask())
    (tokens.mul_(2).sum() + back.mul_(3).sum()).backward()
    assert torch.equal(x.grad, masked(torch.full_like(x, 5), mask()))


def test_maps_made_in_inference_mode_serve_training():
    with torch.inference_mode():
        packing, indices = aa.Packing.from_mask(mask()), aa.unpad_input(mask(), mask())[1]
    x = randn(3, 4, requires_grad=True)
    aa.pad_input(aa.unpad(x, packing), indices, 3, 4).sum().backward()
    aa.index_first_axis(x.flatten(), indices).sum().backward()
    assert x.grad.tolist() == (2 * mask()).tolist()


@on_both_paths
def test_edited_and_unsorted_indices():
    tokens, indices, *_ = aa.unpad_input(torch.arange(12, device=DEVICE).view(3, 4), mask())
    assert aa.pad_input(tokens, indices, 2, 4).tolist() == [[0, 1, 2, 3], [4, 0, 6, 0]]
    indices[0] = 11
    assert aa.pad_input(tokens, indices, 3, 4).tolist() == [[0, 0, 2, 3], [4, 0, 6, 0], [0, 0, 0, 1]]


def test_nothing_outlives_the_indices():
    indices = weakref.ref(aa.unpad_input(mask(), mask())[1])
    gc.collect()
    assert indices() is None


def test_repeated_indices_add_up_their_gradients():
    x = randn(3, 2, requires_grad=True)
    aa.index_first_axis(x, [2, 0, 2]).sum().backward()
    assert x.grad[:, 0].tolist() == [1, 0, 2]


def test_the_rest_of_bert_padding():
    x = randn(2, 6, 2, requires_grad=True)
    lengths = torch.tensor([[2, 3, 0, 0, 0, 0], [6, 0, 0, 0, 0, 0]], device=DEVICE)
    tokens, indices, offsets, longest = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (indices.tolist(), offsets.tolist(), longest) == ([*range(5), *range(6, 12)], [0, 2, 5, 11], 6)
    assert offsets.dtype == torch.int32
    flat = bert_padding.rearrange(x, "b s ... -> (b s) ...")
    assert torch.equal(
        bert_padding.index_put_first_axis(tokens, indices, 12), flat * (torch.arange(12) != 5).to(x)[:, None]
    )
    picked, residual = bert_padding.index_first_axis_residual(flat, indices)
    assert residual.data_ptr() == x.data_ptr()
    (picked.sum() + residual.sum()).backward()
    assert x.grad[..., 0].tolist() == [[2] * 5 + [1], [2] * 6]


def with_capacity(x, keep):
    packing = aa.Packing.from_mask(keep, capacity=keep.numel())
    tokens = aa.unpad(x, packing)
    return tokens, aa.pad(tokens, packing)


def compile_counting(function, graphs):
    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("inductor" if DEVICE.type == "cuda" else "aot_eager")(graph, inputs)

    torch._dynamo.reset()
    return torch.compile(function, fullgraph=True, backend=backend)


@pytest.mark.parametrize("round_trip", [through_packing, through_indices, with_capacity])
def test_one_compiled_graph_serves_every_mask(round_trip):
    if torch.__version__ < "2.8" and round_trip is not with_capacity:
        pytest.skip("torch 2.7 compiles a mask's padding whole only with a capacity")
    graphs = []
    compiled = compile_counting(lambda x, keep: round_trip(x, keep)[1] * 2, graphs)
    for keep in (mask(), 1 - mask(), 0 * mask()):
        x = randn(3, 4, 2, requires_grad=True)
        out = compiled(x, keep)
        assert torch.equal(out, 2 * masked(x, keep))
        assert torch.equal(torch.autograd.grad(out, x, x)[0], out)
    assert len(graphs) == 1


@pytest.mark.parametrize("groups", [False, True])
def test_compiled_with_a_packing_from_outside(groups):
    graphs = []
    compiled = compile_counting(lambda x, packing: aa.unpad(aa.pad(x, packing).flip(1), packing), graphs)
    for n in (3, 5, 8, 9):
        packing = aa.Packing.from_groups([n], [[2, n]]) if groups else aa.Packing.from_lengths([n, 2, n])
        x = randn(2 * n + 2, 2, requires_grad=True)
        ours, eager = compiled(x, packing), aa.unpad(aa.pad(x, packing).flip(1), packing)
        torch.testing.assert_close(ours, eager)
        torch.testing.assert_close(*(torch.autograd.grad(out.sum(), x) for out in (ours, eager)))
    assert len(graphs) <= 2


def test_tensors_without_data():
    packing = aa.Packing.from_mask(mask())
    assert aa.pad(torch.empty(5, 7, device="meta"), packing).shape == (3, 4, 7)
    with FakeTensorMode():
        assert with_capacity(torch.empty(3, 4, 7), torch.empty(3, 4, dtype=torch.bool))[0].shape == (12, 7)


X, PACKING = torch.zeros(3, 4, 2), aa.Packing.from_mask(torch.tensor(MASK))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: aa.unpad(X, torch.tensor(MASK)), TypeError, "Packing.from_mask"),
        (lambda: aa.unpad([1], PACKING), TypeError, "x must be a tensor"),
        (lambda: aa.unpad(X[0, 0], PACKING), ValueError, r"\[B, S, ...\]"),
        (lambda: aa.unpad(X[:, :3], PACKING), ValueError, r"\(3, 4\), got shape \(3, 3, 2\)"),
        (lambda: aa.unpad(X[:2], PACKING), ValueError, "padded shape"),
        (lambda: aa.unpad(X, aa.Packing.from_lengths([1, 5, 1])), ValueError, "longest"),
        (lambda: aa.pad(X[0], PACKING), ValueError, "5 tokens"),
        (lambda: aa.pad(X, aa.Packing.from_cache([1])), ValueError, "from_cache"),
        (lambda: aa.unpad_input(X, torch.ones(4, 3)), ValueError, "attention_mask"),
        (lambda: aa.unpad_input(X, torch.full((3, 4), -1e9)), ValueError, "additive"),
        (lambda: aa.unpad_input(X, torch.full((3, 4), -1e9), torch.zeros(3, 4)), ValueError, "additive"),
        (lambda: aa.unpad_input(X, torch.ones(3, 4), torch.full((3, 4), -10000)), ValueError, "additive"),
        (lambda: aa.pad_input(X, torch.tensor([0, 1, 12]), 3, 4), ValueError, "below 12"),
        (lambda: aa.pad_input(X, torch.tensor([0, 1, -1]), 3, 4), ValueError, "at least 0"),
        (lambda: aa.pad_input(X, torch.tensor([0, 1]), 3, 4), ValueError, "each of the 2 indices"),
        (lambda: aa.pad_input(X, torch.tensor([0, 1, 2]), 3.0, 4), TypeError, "batch"),
        (lambda: aa.index_first_axis(X, torch.tensor([3])), ValueError, "below 3"),
        (lambda: aa.index_first_axis(X, torch.tensor([True, False])), TypeError, "integers"),
        (
            lambda: bert_padding.unpad_input_for_concatenated_sequences(X, torch.full((3, 4), 2)),
            ValueError,
            "at most 4",
        ),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize(
    "call", [lambda: aa.unpad(X, PACKING), lambda: aa.unpad_input(X, MASK), lambda: aa.pad_input(X, [0, 1, 2], 1, 3)]
)
def test_a_first_use_chooses_the_platform(call, monkeypatch):
    selection.deactivate()
    monkeypatch.setenv("ANYATTN_PLATFORM", "abacus")
    with pytest.raises(aa.PlatformError, match="abacus"):
        call()


@pytest.mark.gpu
@pytest.mark.parametrize("call", ["pad_input(x, bad, 2, 2)", "pad_input(x, bad, 2, 2**20)", "index_first_axis(x, bad)"])
def test_a_bad_device_index_is_an_error(call):
    code = (
        f"import torch, anyattn; x = torch.ones(2, 8).cuda(); bad = torch.tensor([0, -1]).cuda(); anyattn.{call}.cpu()"
    )
    assert "device-side assert" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


@pytest.mark.gpu
def test_a_cuda_graph_follows_its_mask_and_indices():
    x, keep = randn(3, 4, 8), mask()
    tokens, indices, *_ = aa.unpad_input(x, keep)
    with_capacity(x, keep), aa.pad_input(tokens, indices, 3, 4)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        back, placed = with_capacity(x, keep)[1], aa.pad_input(tokens, indices, 3, 4)
    keep.copy_(1 - keep)
    indices += 5
    graph.replay()
    assert torch.equal(back, masked(x, keep))
    assert torch.equal(placed.flatten(0, 1)[indices], tokens)


@pytest.mark.gpu
def test_only_unpad_input_syncs():
    x, packing = randn(3, 4, 8, requires_grad=True), aa.Packing.from_mask(mask())
    indices = aa.unpad_input(x, mask())[1]
    torch.cuda.set_sync_debug_mode("error")
    try:
        for places in (indices, indices.clone()):
            aa.pad(aa.unpad(aa.pad_input(aa.unpad(x, packing), places, 3, 4), packing), packing).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(x.grad, masked(torch.full_like(x, 2), mask()))


@pytest.mark.gpu
def test_more_than_two_billion_elements():
    x = torch.zeros(2, 1100, 2**20, dtype=torch.int8, device=DEVICE)
    x[-1, -3:] = torch.tensor([[1], [2], [3]], device=DEVICE)
    keep = torch.ones(2, 1100, dtype=torch.bool, device=DEVICE)
    keep[-1, -2] = False
    tokens, back = through_indices(x, keep)
    assert tokens.numel() > 2**31
    assert tokens[-3:, -1].tolist() == [0, 1, 3]
    assert back[-1, -3:, -1].tolist() == [1, 0, 3]


@on_both_paths
@pytest.mark.parametrize("rows", [[[0, 1, 1, 1, 0], [1, 1, 1, 1, 1]], [[0] * 5] * 2])
def test_the_calls_of_a_verl_trainer(rows):
    keep = torch.tensor(rows, device=DEVICE)
    ids, positions = (
        torch.randint(2**40, (2, 5), device=DEVICE),
        torch.randint(9, (2, 4, 5), device=DEVICE).transpose(0, 1),
    )
    tokens, indices, cu_seqlens, *_ = verl.unpad_input(ids.unsqueeze(-1), attention_mask=keep)
    nested = torch.nested.nested_tensor_from_jagged(tokens.squeeze(-1), offsets=cu_seqlens)
    assert [row.tolist() for row in nested.unbind()] == [row[real.bool()].tolist() for row, real in zip(ids, keep)]
    indices = pickle.loads(pickle.dumps(indices))
    picked = verl.index_first_axis(verl.rearrange(positions, "c b s ... -> (b s) c ..."), indices)
    assert torch.equal(picked, positions[:, keep.bool()].T)
    log_probs = randn(len(indices), requires_grad=True)
    padded = verl.pad_input(hidden_states=log_probs.unsqueeze(-1), indices=indices, batch=2, seqlen=5).squeeze(-1)
    assert torch.equal(torch.autograd.grad(padded, log_probs, ids.float())[0], ids[keep.bool()].float())
