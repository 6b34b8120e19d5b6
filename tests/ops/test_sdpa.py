"""`sdpa` against torch's own function on its math backend."""

import math
import random

import pytest
import torch
import torch._dynamo
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils.checkpoint import checkpoint

import anyattn as aa
from anyattn.dispatch.sdpa.arguments import translate
from tests.harness import DEVICE, HALF, compare

FUSED = "cudnn,torch_flash,efficient" if DEVICE.type == "cuda" else "cpu"


def formula(*arguments, **options):
    """In the inputs' own precision, which sets the tolerance."""
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(*arguments, **options)
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(False)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def check(tensors, mask=None, function=aa.sdpa, **options):
    """A fourth tensor is a mask that needs its gradient."""

    def run(function):
        def call(q, k, v, given=mask):
            if given is mask and type(mask) is torch.Tensor and mask.is_floating_point() and q.dtype == torch.float64:
                given = mask.double()
            return function(q, k, v, given, **options), None

        return call

    compare(run(function), run(formula), tensors, ["dq", "dk", "dv", "bias"])


def route_of(*arguments, **options):
    with aa.patch_sdpa() as router:
        F.scaled_dot_product_attention(*arguments, **options)
    (route,) = router.routes
    return route


def draw(rng):
    """Any call within the contract: ranks, broadcasting, groups, strides and masks."""
    dtype = rng.choice([torch.float32, torch.float64, torch.float16, torch.bfloat16])
    grouped, usual = rng.random() < 0.3, rng.random() < 0.5
    leading = [rng.choice([1, 2, 3]) for _ in range(2 if usual else rng.randint(grouped, 3))]
    rows, keys = (rng.choice([1, 2, 7, 33, 140]) for _ in range(2))
    size = rng.choice([1, 8, 20])
    if size == 1 and dtype.itemsize == 2:  # so few numbers do not show plain torch's rounding, which sets the bound
        dtype = torch.float32

    def some_of(axes, keep=0):
        axes = [1 if rng.random() < 0.3 else axis for axis in axes]
        return axes[rng.randint(0, len(axes) - keep) :]

    axes = [list(leading) if usual else some_of(leading, grouped) for _ in range(3)]
    if grouped:
        axes[0][-1], axes[1][-1] = 6, rng.choice([1, 2, 3, 6])
        axes[2][-1] = rng.choice([axes[1][-1], axes[1][-1], 2, 3])

    def strided(shape, dtype):
        order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.3 else range(len(shape))
        return torch.empty_permuted(shape, list(order), dtype=dtype, device=DEVICE).copy_(torch.randn(shape))

    tails = (rows, size), (keys, size), (keys, rng.choice([size, size, 16]))
    tensors = [strided([*own, *tail], dtype) for own, tail in zip(axes, tails)]
    options = {"enable_gqa": grouped, "scale": rng.choice([None, None, 0.3, -0.2, 0.0])}
    scores = [*torch.broadcast_shapes(axes[0], [*axes[1][:-1], 6] if grouped else axes[1]), rows, keys]
    kind = rng.choice(["none", "causal", "bool", "float", "float32", "learned"])
    if kind in ("none", "causal"):
        return tensors, None, {**options, "is_causal": kind == "causal"}
    # A mask that is the same for every key has a gradient of pure rounding error.
    shape = [*some_of(scores[:-1]), keys] if kind == "learned" else some_of(scores)
    mask = strided(shape, torch.float32 if kind == "float32" else dtype)
    if kind == "learned":
        return [*tensors, mask], None, options
    mask = mask > -0.5 if kind == "bool" else mask.masked_fill(mask < -1, -math.inf)
    return tensors, mask.expand(scores) if rng.random() < 0.2 else mask, options


@pytest.mark.filterwarnings("ignore:anyattn is using its slow reference")
@pytest.mark.parametrize("handed_to_torch", [True, False])
@pytest.mark.parametrize("seed", range(6))
def test_any_call_equals_the_math_backend(seed, handed_to_torch, monkeypatch):
    if not handed_to_torch:
        monkeypatch.setattr("anyattn.dispatch.sdpa.handoff._acceptable_kernels", lambda *_: {})
    rng = random.Random(seed)
    with aa.use_backends(f"{FUSED},reference"):
        for _ in range(50 if DEVICE.type == "cpu" else 15):  # cuDNN plans each new shape
            tensors, mask, options = draw(rng)
            print([(x.dtype, x.shape, x.stride()) for x in (*tensors, mask) if x is not None], options)
            check(tensors, mask, **options)


@pytest.mark.parametrize("size", [(1, 2, 43), (2, 4, 300)], ids=["small", "large"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("hidden", ["false", "minus_infinity", "finfo_min"])
def test_wholly_hidden_rows(hidden, dtype, size):
    length = size[-1]
    mask = torch.ones(length, length, dtype=torch.bool, device=DEVICE).tril()
    mask[:, :3] = False
    if hidden != "false":
        value = -math.inf if hidden == "minus_infinity" else torch.finfo(dtype).min
        mask = torch.where(mask, 0, torch.tensor(value)).to(dtype)
    with aa.use_backends(f"{FUSED},reference"):
        check([randn(*size, 64, dtype=dtype) for _ in range(3)], mask)


@pytest.mark.parametrize("make", [causal_lower_right, causal_upper_left])
@pytest.mark.parametrize("lengths", [(2, 5), (5, 5), (1, 5)])
def test_causal_bias(make, lengths):
    tensors, bias = [randn(2, 2, length, 64, dtype=HALF) for length in (*lengths, lengths[1])], make(*lengths)
    compare(lambda *x: (aa.sdpa(*x, bias), None), lambda *x: (formula(*x, bias._materialize(DEVICE)), None), tensors)
    with pytest.raises(ValueError, match="is_causal"):
        aa.sdpa(*tensors, bias, is_causal=True)


def test_is_causal_is_top_left_and_composes_with_a_mask():
    q, k, v = (randn(2, length, 64, dtype=HALF) for length in (2, 5, 5))
    torch.testing.assert_close(aa.sdpa(q, k, v, is_causal=True)[:, 0], v[:, 0])
    torch.testing.assert_close(aa.sdpa(q, k, v, torch.arange(5, device=DEVICE) > 0, is_causal=True)[:, 1], v[:, 1])


def test_masks_and_operands_are_never_copied():
    q, mask = randn(2, 4, 6, 8), randn(2, 1, 1, 6)
    for given, field in ((mask > 0, "mask"), (mask, "bias")):
        call, _ = translate(q, q[:1, :1], q[:1, :1], given.expand(2, 4, 6, 6), 0.0, False, None, False)
        assert getattr(call, field).shape == given.shape
        assert getattr(call, field).data_ptr() == given.data_ptr()
        assert call.q.data_ptr() == call.k.data_ptr() == q.data_ptr()


@pytest.mark.parametrize("shapes", [((2, 3, 8), (2, 0, 8)), ((2, 0, 8), (2, 3, 8)), ((0, 2, 3, 8), (0, 2, 3, 8))])
def test_empty_tensors(shapes):
    q, k = (randn(*shape) for shape in shapes)
    assert torch.equal(aa.sdpa(q, k, k), torch.zeros_like(q))


@pytest.mark.parametrize("length", [10, 300])
@pytest.mark.parametrize("mask_dtype", [None, torch.bool, torch.float32], ids=str)
def test_autocast(mask_dtype, length):
    q, k, v = randn(1, 4, length, 64), randn(1, 4, length, 64, dtype=torch.bfloat16), randn(1, 4, length, 64)
    mask = mask_dtype and randn(length, length).relu().to(mask_dtype)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        torch.testing.assert_close(aa.sdpa(q, k, v, mask), formula(q, k, v, mask), atol=0.03, rtol=0.03)


BAD = {
    "rank 2 or more": lambda x: ((x[0, 0, 0], x, x), {}),
    "rank 3 or more": lambda x: ((x[0, 0], x, x), {"enable_gqa": True}),
    r"\[..., Sk, D\]": lambda x: ((x, x[..., :4], x), {}),
    r"\[..., Sk, Dv\]": lambda x: ((x[0], x[0], x[0, :, :3]), {}),
    "enable_gqa=True": lambda x: ((x, x[:, :2], x[:, :2]), {}),
    "divide": lambda x: ((x, x[:, :3], x[:, :3]), {"enable_gqa": True}),
    "one floating-point dtype": lambda x: ((x, x.double(), x), {}),
    "bool, float32": lambda x: ((x, x, x, x[..., :6].long()), {}),
    "must broadcast": lambda x: ((x[:1], x[:1], x[:1], x[:1, ..., :6].expand(2, -1, -1, -1)), {}),
    "dropout_p": lambda x: ((x, x, x), {"dropout_p": 1.5}),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_arguments_raise_what_callers_of_either_function_catch(message):
    x = randn(2, 4, 6, 8)
    aa.sdpa(x, x, x)
    arguments, options = BAD[message](x)
    with pytest.raises((RuntimeError, IndexError)):
        formula(*arguments, **options)
    with pytest.raises(ValueError, match=message) as raised:
        aa.sdpa(*arguments, **options)
    assert isinstance(raised.value, RuntimeError)


@pytest.mark.parametrize("rank", [3, 4])
def test_is_causal_must_be_a_bool(rank):
    x = randn(*[64] * rank, dtype=HALF)[:2, :2]
    aa.sdpa(x, x, x, is_causal=True)
    with pytest.raises(TypeError, match="is_causal"):
        aa.sdpa(x, x, x, is_causal=1)


@pytest.mark.parametrize("length", [16, 400])
@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_is_replayed_under_checkpointing(reentrant, length):
    q, k, v = (randn(1, 2, length, 64, dtype=HALF).requires_grad_() for _ in range(3))
    results = []
    for wrap in (lambda f, *x: f(*x), lambda f, *x: checkpoint(f, *x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        v.grad = None
        out = wrap(lambda *x: aa.sdpa(*x, dropout_p=0.5), q, k, v)
        out.sum().backward()
        results.append((out, v.grad))
    torch.testing.assert_close(*results)
    assert not torch.allclose(out, aa.sdpa(q, k, v), atol=0.05)
    assert not aa.sdpa(q, k, v, dropout_p=1.0).any()


def test_dropout_beside_a_finfo_min_row_does_not_depend_on_gradients():
    x, mask = torch.randn(1, 2, 9, 8, requires_grad=True), torch.full((9, 9), torch.finfo(torch.float32).min)
    outs = []
    for training in (False, True):
        with torch.set_grad_enabled(training):
            torch.manual_seed(1)
            outs.append(aa.sdpa(x, x, x, mask, 0.5))
    torch.testing.assert_close(*outs)


def test_sdpa_kernel_and_strides_are_followed():
    x = torch.randn(1, 2, 9, 8)
    assert route_of(x, x, x) == "torch:cpu"
    assert route_of(x.mT.contiguous().mT, x, x) == "torch:math"
    with sdpa_kernel(SDPBackend.MATH):
        assert route_of(x, x, x) == "torch:math"


def test_filters_hold_for_calls_that_torch_could_serve():
    x = randn(2, 4, 16, 64, dtype=HALF)
    fused = route_of(x, x, x)
    assert fused.removeprefix("torch:") in FUSED.split(",") and fused.startswith("torch:")
    with aa.use_backends("-" + fused.removeprefix("torch:")):
        assert fused.removeprefix("torch:") not in route_of(x, x, x)
    with aa.use_backends("reference"):
        assert route_of(x, x, x) == "reference"
    with aa.use_backends("cpu" if DEVICE.type == "cpu" else "cudnn"), pytest.raises(aa.BackendError):
        aa.sdpa(x, x, x, scale=-1.0)
    assert route_of(x, x, x) == fused


def test_large_calls_never_fall_to_the_quadratic_formula():
    x = torch.randn(2, 1500, 8)
    assert route_of(x, x, x) == "cpu"
    assert route_of(x[None], x[None], x[None, ..., :4]) == "cpu"
    assert route_of(*[x[None].mT.contiguous().mT] * 3) == "cpu"
    assert route_of(x[None], x[None], x[None], dropout_p=0.1) == "reference"


def test_the_cpu_skips_padded_keys_and_leaves_dense_masks_to_torch(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    x = torch.randn(2, 2, 1100, 8)
    for lengths, route in (([1100, 1000], "torch:cpu"), ([1100, 50], "cpu"), ([1100, 1100], "torch:cpu")):
        mask = torch.arange(1100) < torch.tensor(lengths).view(2, 1, 1, 1)
        assert route_of(x, x, x, mask) == route
        check([x, x, x], mask)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [64, 197, 256, 704])
@pytest.mark.parametrize("kind", ["plain", "causal", "masked", "cudnn"])
def test_very_low_logits_have_finite_gradients(length, kind):
    """cuDNN's backward gives NaN there unless the keys fill its tiles."""
    q, k, v = (randn(2, 4, length, 64, dtype=torch.bfloat16) for _ in range(3))
    q[..., 0], k[..., 0] = 32, -32
    mask = torch.arange(length, device=DEVICE).expand(2, 1, 1, -1) < length - 9 if kind == "masked" else None
    with aa.use_backends("cudnn" if kind == "cudnn" else ""):
        check([q, k, v], mask, is_causal=kind == "causal")


@pytest.mark.gpu
@pytest.mark.parametrize("masked", [False, True])
def test_ragged_calls_that_go_to_torch_do_not_meet_cudnn(masked):
    x, mask = randn(4, 12, 77, 64, dtype=HALF), torch.rand(4, 1, 1, 77, device=DEVICE) < 0.8 if masked else None
    assert route_of(x, x, x, mask) == ("torch:efficient" if masked else "torch:torch_flash")
    check([x, x + 1, x - 1], mask)


def test_a_repeated_call_follows_autocast():
    x = randn(2, 2, 9, 64, dtype=torch.bfloat16)
    with aa.use_backends("reference"), sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # which keeps it from torch
        for dtype in (torch.bfloat16, torch.float16, torch.bfloat16):
            with torch.autocast(DEVICE.type, dtype):
                assert [aa.sdpa(x, x, x).dtype for _ in range(3)] == [dtype] * 3


def test_vmap_and_forward_mode():
    q, k, v = (torch.randn(3, 1, 2, 5, 8) for _ in range(3))
    torch.testing.assert_close(torch.vmap(aa.sdpa)(q, k, v), formula(q, k, v))
    primals = q[0], k[0], v[0]
    torch.testing.assert_close(torch.func.jvp(aa.sdpa, primals, primals), torch.func.jvp(formula, primals, primals))


def test_platform_method():
    x = randn(2, 2, 9, 64, dtype=HALF)
    check([x, x, x], function=aa.current_platform().sdpa, is_causal=True)


@pytest.mark.parametrize("kind", ["causal", "grouped_mask", "broadcast_bias"])
@torch._dynamo.config.patch(error_on_recompile=True)
def test_compiles_once_for_every_length(kind):
    torch._dynamo.reset()
    compiled = torch.compile(aa.sdpa, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (9, 17, 30):
        q, k = randn(3, 4, length, 64, dtype=HALF), randn(3, 2, length + 1, 64, dtype=HALF)
        mask = randn(length, length + 1, dtype=HALF)
        if kind == "causal":
            check([q, q + 1, q + 2], function=compiled, is_causal=True)
        elif kind == "grouped_mask":
            check([q, k, k + 1], mask > 0, function=compiled, enable_gqa=True)
        else:
            check([q, k[0, 0], k[1, :1], mask], function=compiled)


@pytest.mark.parametrize("length", [4, 300])
def test_a_mask_and_is_causal_both_apply(length):
    q, k, v = (randn(2, 2, length, 16) for _ in range(3))
    keys = (torch.arange(length, device=DEVICE) != 2).view(1, 1, 1, -1)
    both = keys & torch.ones(length, length, dtype=torch.bool, device=DEVICE).tril()
    torch.testing.assert_close(aa.sdpa(q, k, v, keys, is_causal=True), formula(q, k, v, both), atol=1e-4, rtol=1e-4)
