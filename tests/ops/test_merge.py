"""`merge_attention` against attention over all keys at once, and against its formula in float64."""

import math
import random

import pytest
import torch

import anyattn as aa
from anyattn.dispatch import cache
from tests import harness, oracle
from tests.harness import DEVICE, HALF

BACKENDS = ["reference", "triton"]


def parts(shape, count, dtype=HALF):
    outputs = [torch.randn(shape, device=DEVICE).to(dtype) for _ in range(count)]
    return outputs, [3 * torch.randn(shape[:-1], device=DEVICE) for _ in range(count)]


def definition(outputs, lses):
    weights = torch.stack(lses).softmax(0)[..., None]
    return (torch.stack(outputs) * weights).sum(0).to(outputs[0].dtype), torch.stack(lses).logsumexp(0)


def check(merge, outputs, lses):
    count = len(outputs)
    harness.compare(
        lambda *x: merge(x[:count], x[count:]),
        lambda *x: definition(x[:count], x[count:]),
        [*outputs, *lses],
        [f"{name} {n}" for name in ("dout", "dlse") for n in range(count)],
        lse_grad=True,
    )


def on(backend):
    harness.device_for(backend)
    return lambda outputs, lses: aa.merge_attention(outputs, lses, backend=backend)


@pytest.mark.parametrize(
    ("shape", "count", "dtype"),
    [((2, 37, 3, 64), 2, HALF), ((70, 2, 40), 3, torch.float32), ((9, 5), 1, HALF), ((2, 2, 3, 2, 64), 10, HALF)],
)
@pytest.mark.parametrize("backend", BACKENDS)
def test_results_and_gradients(backend, shape, count, dtype):
    check(on(backend), *parts(shape, count, dtype))


@pytest.mark.parametrize("backend", BACKENDS)
def test_any_strides_and_huge_lses(backend):
    rng = random.Random(0)
    for _ in range(6):
        outputs, lses = parts((2, 5, 3, 64), 2)
        order = rng.sample(range(4), 4)
        outputs[0] = torch.empty_permuted(outputs[0].shape, order, dtype=HALF, device=DEVICE).copy_(outputs[0])
        outputs[1] = torch.cat([outputs[1], outputs[1][..., : rng.choice([1, 8])]], -1)[..., :64]
        offset = rng.choice([0, 1e5, -1e5])
        check(on(backend), outputs, [(lses[0] + offset).mT.contiguous().mT, (lses[1] + offset)[:1].expand(2, 5, 3)])


@pytest.mark.parametrize("backend", BACKENDS)
def test_split_keys_merge_to_attention_over_all(backend):
    q, k, v = harness.inputs(DEVICE, (1, 9), (1, 20), size=40, dtype=torch.float32)
    mask = torch.rand(9, 20, device=DEVICE) < 0.3
    mask[2] = False

    def ours(q, k, v):
        spans = slice(0, 3), slice(3, 3), slice(3, 20)
        options = {"return_lse": True, "backend": "reference"}
        return on(backend)(*zip(*(aa.attention(q, k[:, at], v[:, at], mask=mask[:, at], **options) for at in spans)))

    harness.compare(ours, lambda *x: oracle.attention(*x, mask=mask), [q, k, v], lse_grad=True)


@pytest.mark.parametrize("infinity", [-math.inf, math.inf])
@pytest.mark.parametrize("backend", BACKENDS)
def test_empty_parts_reach_nothing(backend, infinity):
    outputs, lses = parts((1, 4, 2, 64), 2)
    for out, lse, rows in zip(outputs, lses, ([0, 1], [1])):
        out[:, rows], lse[:, rows] = math.nan, infinity
    leaves = [x.requires_grad_() for x in (*outputs, *lses)]
    out, lse = on(backend)(outputs, lses)
    assert torch.equal(out[:, 0], outputs[1][:, 0]) and torch.equal(lse[:, 0], lses[1][:, 0])
    assert not out[:, 1].any() and (lse[:, 1] == -math.inf).all()
    incoming = [torch.ones_like(x).index_fill(1, torch.tensor(1, device=DEVICE), math.nan) for x in (out, lse)]
    grads = torch.autograd.grad((out, lse), leaves, incoming)
    assert all(grad.isfinite().all() and not grad[:, 1].any() for grad in grads)
    assert not grads[0][:, 0].any() and not grads[2][:, 0].any() and (grads[1][:, 0] == 1).all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_nan_lse_is_not_taken_for_an_empty_part(backend):
    outputs, lses = parts((1, 4, 2, 64), 2)
    lses[0][:, 0], lses[1][:, 0] = math.nan, -math.inf
    assert all(x[:, 0].isnan().all() and x[:, 1:].isfinite().all() for x in on(backend)(outputs, lses))


@pytest.mark.parametrize("backend", BACKENDS)
def test_mixed_dtypes_stacked_parts_and_no_tokens(backend):
    outputs, lses = parts((1, 4, 2, 64), 2)
    merged = on(backend)([outputs[0].float(), outputs[1]], torch.stack(lses))
    torch.testing.assert_close(merged, definition([x.float() for x in outputs], lses))
    assert on(backend)(*parts((1, 0, 2, 64), 2))[0].shape == (1, 0, 2, 64)


def test_every_kind_of_derivative():
    leaves = [x.double().requires_grad_() for group in parts((2, 3), 2) for x in group]

    def merge(*x):
        return aa.merge_attention(x[:2], x[2:])

    assert torch.autograd.gradcheck(merge, leaves, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(merge, leaves)


def test_the_kernel_has_second_derivatives():
    outputs, lses = parts((70, 2, 40), 3, torch.float32)
    results = []
    for merge in (on("triton"), definition):
        lse = lses[0].clone().requires_grad_()
        (first,) = torch.autograd.grad(merge(outputs, [lse, *lses[1:]])[0].square().sum(), lse, create_graph=True)
        results.append(torch.autograd.grad(first.sum(), lse))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_compiles_whole():
    check(torch.compile(aa.merge_attention, fullgraph=True, backend="aot_eager"), *parts((2, 5, 3, 8), 3))


def test_its_own_variable_filters_it(monkeypatch):
    monkeypatch.setenv("ANYATTN_BACKENDS_MERGE", " -Reference, -triton")
    cache.clear()
    with pytest.raises(aa.BackendError, match="reference: banned by ANYATTN_BACKENDS_MERGE"):
        aa.merge_attention(*parts((3, 8), 2))
    with pytest.raises(aa.BackendError, match="cpu: does not serve the merge operation"):
        aa.merge_attention([torch.ones(3, 8)], [torch.ones(3)], backend="cpu")


@pytest.mark.gpu
def test_a_gpu_gets_the_kernel():
    outputs, lses = parts((2, 37, 3, 64), 2)
    assert "_Merge" in aa.merge_attention(outputs, [lse.requires_grad_() for lse in lses])[0].grad_fn.name()


OUT, LSE = torch.zeros(2, 5, 3, 8), torch.zeros(2, 5, 3)


@pytest.mark.parametrize(
    ("outputs", "lses", "error", "message"),
    [
        ([], [], ValueError, "at least one"),
        ([OUT, OUT], [LSE], ValueError, "got 2 and 1"),
        ([OUT, OUT[:1]], [LSE, LSE], ValueError, "share one shape"),
        ([OUT, OUT], [LSE, LSE.mT], ValueError, r"lses\[1\] must be shaped .* \(2, 5, 3\), got \(2, 3, 5\)"),
        ([OUT], [LSE.to("meta")], ValueError, "every part must be on cpu"),
        ([OUT], [None], TypeError, "lses must hold floating-point tensors"),
        ([OUT.long()], [LSE], TypeError, "got torch.int64"),
        (None, [LSE], TypeError, "outputs must be a list"),
    ],
)
def test_bad_arguments_are_named(outputs, lses, error, message):
    with pytest.raises(error, match=message):
        aa.merge_attention(outputs, lses)


def test_meta_tensors_and_vmap():
    assert aa.merge_attention([OUT.to("meta")] * 2, [LSE.to("meta")] * 2)[0].shape == OUT.shape
    outputs, lses = parts((2, 5, 3, 8), 2, torch.float32)
    torch.testing.assert_close(torch.vmap(aa.merge_attention)(outputs, lses), definition(outputs, lses))
