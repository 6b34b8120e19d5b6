"""How `attention` fits torch: compilation, higher derivatives, transforms, autocast, modes and counters."""

import random
import subprocess
import sys

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import anyattn as aa
from anyattn.core.describe import describe
from anyattn.dispatch import operator_schema
from anyattn.shims.flash_attn import flash_attn_func
from anyattn.shims.flash_attn.ops.triton.cross_entropy import cross_entropy_loss
from tests import oracle
from tests.harness import DEVICE, HALF, inputs

DTYPE = HALF if DEVICE.type == "cuda" else torch.float32
CLOSE = {"atol": 0.15, "rtol": 3e-2} if DEVICE.type == "cuda" else {"atol": 1e-4, "rtol": 1e-4}


def leaves(*shapes, dtype=DTYPE, **sizes):
    return [x.requires_grad_() for x in inputs(DEVICE, *shapes, dtype=dtype, **{"heads": 2, "kv_heads": 1, **sizes})]


def with_gradients(out, tensors):
    return out, *torch.autograd.grad(out.square().sum(), tensors)


@pytest.mark.parametrize("case", ["dense", "packed", "options"])
def test_opcheck(case):
    options = {
        "dense": {"causal": True},
        "packed": {"packing": aa.Packing.from_lengths([3, 6]).to(DEVICE), "window": (2, 1)},
        "options": {
            "bias": torch.randn(1, 2, 9, 9, device=DEVICE, requires_grad=True),
            "sinks": torch.randn(2, device=DEVICE, requires_grad=True),
            "dropout": 0.2,
            "return_lse": True,
        },
    }[case]
    call = describe(*leaves((9,) if case == "packed" else (2, 9)), deterministic=True, **options)
    arguments = operator_schema.flatten(call, None)
    torch.library.opcheck(torch.ops.anyattn.attention.default, arguments)
    plain = [x.detach() if isinstance(x, torch.Tensor) else x for x in arguments]
    out, lse = torch.ops.anyattn.attention(*plain)
    torch.library.opcheck(torch.ops.anyattn.attention_backward.default, (out, None, out, lse, *plain))


@pytest.mark.parametrize("seed", range(8))
def test_the_kernel_refuses_the_offsets_that_torch_does(seed, asserting):
    from anyattn.kernels.common.checks import require_offsets

    rng = random.Random(seed)
    offsets = torch.tensor([0, *(rng.randint(0, 3) for _ in range(rng.choice([1, 1024, 2500])))]).cumsum(0).int()
    tokens = int(offsets[-1])
    require_offsets(offsets, tokens)
    at = [0, len(offsets) - 1, rng.randrange(1, len(offsets))][seed % 3]
    offsets[at] = rng.choice([-1, tokens + 1])
    with pytest.raises(asserting, match="cu_seqlens must start at 0"):
        require_offsets(offsets, tokens)


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs CUDA graphs")
def test_inductors_cuda_graphs_follow_new_offsets():
    torch.compiler.reset()

    def layer(q, k, v, offsets):
        return aa.attention(q, k, v, packing=aa.Packing.from_cu_seqlens(offsets), causal=True)

    compiled, tensors = torch.compile(layer, fullgraph=True, mode="reduce-overhead"), leaves((300,), size=64)
    for middle in (100, 7, 299, 150, 0):
        offsets = torch.tensor([0, middle, 300], dtype=torch.int32, device=DEVICE)
        torch.compiler.cudagraph_mark_step_begin()
        results = (with_gradients(one(*tensors, offsets), tensors) for one in (compiled, layer))
        torch.testing.assert_close(*results, **CLOSE)


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("built", ["outside", "inside", "dense"])
def test_one_graph_serves_every_length(built, dynamic):
    torch.compiler.reset()

    def layer(q, k, v, given):
        packing = aa.Packing.from_cu_seqlens(given) if built == "inside" else given
        return aa.attention(q * 2, k, v, packing=packing, causal=True, window=(5, 0))

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    for step, lengths in enumerate([[3, 4], [9, 2, 2], [5, 5, 5, 6], [30, 1], [4, 0, 7, 7, 7]]):
        packing = aa.Packing.from_lengths(lengths).to(DEVICE)
        given = {"outside": packing, "inside": packing.cu_seqlens, "dense": None}[built]
        tensors = leaves((3, sum(lengths)) if built == "dense" else (sum(lengths),))
        with torch._dynamo.config.patch(error_on_recompile=step >= (1 if dynamic else 2)):
            results = [with_gradients(function(*tensors, given), tensors) for function in (compiled, layer)]
        torch.testing.assert_close(*results, **CLOSE)


@pytest.mark.parametrize(
    "attend",
    [
        aa.attention,
        aa.sdpa,
        lambda *qkv: torch.nn.functional.scaled_dot_product_attention(*qkv),
        lambda *qkv: flash_attn_func(*qkv, dropout_p=0.0, softcap=0.0),
        lambda x, *_: x * cross_entropy_loss(x[0, 0], torch.arange(2, device=DEVICE), None, 0, 1, 0)[0].sum().cos(),
    ],
    ids=["attention", "sdpa", "patch", "flash", "loss"],
)
def test_checkpointed_layers_compile_with_dynamic_shapes(attend):
    """A default of `0.0` would be symbolic, and torch 2.13 fails when two checkpoints read one. So ours are `0`."""
    torch.compiler.reset()

    def two_layers(x):
        for _ in range(2):
            x = checkpoint(attend, x, x, x, use_reentrant=False)
        return x

    x = leaves((2, 9))[0]
    compiled = torch.compile(two_layers, fullgraph=True, backend="aot_eager", dynamic=True)
    with aa.patch_sdpa():
        torch.testing.assert_close(*[with_gradients(function(x), [x]) for function in (compiled, two_layers)], **CLOSE)


FIRST_CALL = """
import torch, anyattn as aa
device = "cuda" if torch.cuda.device_count() else "cpu"
x = torch.randn(2, 6, 2, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
mask = torch.tensor([[1, 1, 1, 0, 0, 0], [0, 1, 1, 1, 1, 1]], device=device)
def layer(x, mask):
    packing = aa.Packing.from_mask(mask, capacity=10)
    q = aa.unpad(x, packing)
    return aa.pad(aa.attention(q, q, q, packing=packing, causal=True), packing)
results = []
for function in (torch.compile(layer, fullgraph=True), layer):
    out = function(x, mask)
    results.append((out, *torch.autograd.grad(out.sum(), x)))
torch.testing.assert_close(*results, atol=5e-2, rtol=5e-2)
"""


def test_inductor_when_the_compiled_call_is_the_first(monkeypatch):
    monkeypatch.setenv("ANYATTN_LOG", "debug")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    done = subprocess.run([sys.executable, "-c", FIRST_CALL], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert " serves " in done.stderr


@pytest.mark.parametrize("lengths", [None, [2, 0, 3]])
def test_second_order_gradients(lengths):
    tensors = leaves((6,) if lengths else (1, 5), dtype=torch.float64, size=3)
    sinks = torch.randn(2, dtype=torch.float64, device=DEVICE, requires_grad=True)
    packing = lengths and aa.Packing.from_lengths(lengths)

    def attend(q, k, v, sinks):
        torch.manual_seed(0)
        return aa.attention(q, k, v, packing=packing, causal=True, sinks=sinks, softcap=2, dropout=0.2, return_lse=True)

    assert torch.autograd.gradcheck(attend, [*tensors, sinks], check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(attend, [*tensors, sinks], fast_mode=True)


def test_a_gradient_penalty_through_a_fused_backend():
    tensors, results = leaves((2, 20), (2, 9)), []
    for attend in (aa.attention, lambda *x, **options: oracle.attention(*(t.float() for t in x), **options)[0]):
        (dq,) = torch.autograd.grad(attend(*tensors, causal=True).square().sum(), tensors[0], create_graph=True)
        results.append(torch.autograd.grad(dq.square().sum() / 100, tensors))
    torch.testing.assert_close(*results, **CLOSE)


def test_transforms():
    q, k, v = inputs(DEVICE, (3, 7), dtype=torch.float32, size=8)
    masks = torch.rand(4, 7, 7, device=DEVICE) < 0.7
    results = []
    for attend in (aa.attention, lambda *x, **options: oracle.attention(*x, **options)[0]):

        def loss(q, k, attend=attend):
            return attend(q, k, v, causal=True).square().sum()

        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(attend(q, forward_ad.make_dual(k, v), v)).tangent
        leaf = q.clone().requires_grad_()
        results.append(
            [
                tangent,
                torch.func.jvp(loss, (q, k), (q, v)),
                torch.vmap(torch.func.grad(loss), (0, None))(torch.stack([q, -q]), k),
                torch.vmap(lambda mask, attend=attend: attend(q, k, v, mask=mask))(masks),
                torch.autograd.grad(attend(leaf, k, v), leaf, torch.stack([q, q * q]), is_grads_batched=True),
            ]
        )
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_learned_alibi_slopes_get_their_gradient():
    tensors = inputs(DEVICE, (2, 7), dtype=torch.float32)
    slopes = torch.rand(4, device=DEVICE, requires_grad=True)
    ours = with_gradients(aa.attention(*tensors, alibi_slopes=slopes), slopes)
    torch.testing.assert_close(
        ours, with_gradients(oracle.attention(*tensors, alibi_slopes=slopes)[0], slopes), **CLOSE
    )


@pytest.mark.parametrize("backend", [None, "reference"])
def test_autocast(backend):
    q, k, v = leaves((2, 9), dtype=torch.float32)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out = aa.attention(q, k, v.bfloat16(), backend=backend)
        out.sum().backward()
    assert q.grad.dtype == torch.float32
    assert torch.equal(out, aa.attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), backend=backend))


def test_a_packing_first_used_in_inference_mode_still_trains():
    tensors = leaves((9,))
    with torch.inference_mode():
        packing = aa.Packing.from_lengths([4, 5]).to(DEVICE)
        inferred = aa.attention(*tensors, packing=packing)
    out, *gradients = with_gradients(aa.attention(*tensors, packing=packing), tensors)
    torch.testing.assert_close(out, inferred, **CLOSE)
    assert all(x.any() for x in gradients)


def test_meta_tensors():
    q, k, v = (x.requires_grad_() for x in inputs("meta", (9,), value_size=32))
    out, lse = aa.attention(q, k, v, packing=aa.Packing.from_lengths([4, 5]), return_lse=True)
    out.sum().backward()
    assert (out.shape, lse.shape, lse.dtype, v.grad.shape) == ((9, 4, 32), (9, 4), torch.float32, v.shape)


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"causal": "top_left"}, {"window": (3, 1)}], ids=str)
@pytest.mark.parametrize("packed", [False, True])
def test_flops_count_the_visible_pairs(options, packed):
    lengths = {"lengths": [9, 2], "kv_lengths": [4, 7]} if packed else {}
    packings = dict(zip(("packing", "kv_packing"), map(aa.Packing.from_lengths, lengths.values())))
    q, k, v = leaves((11,)) if packed else leaves((2, 9), (2, 6))
    pairs = oracle.attention(q.float() * 0, k.float(), v.float(), **lengths, **options)[1].exp().sum().round().item()
    with FlopCounterMode(display=False) as counter:
        aa.attention(q, k, v, **packings, **options).sum().backward()
    assert counter.get_total_flops() == 14 * pairs * 64


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_jit_trace_is_refused_by_name():
    x = torch.randn(1, 9, 2, 8)
    aa.attention(x, x, x)
    with pytest.raises(RuntimeError, match=r"torch\.jit\.trace cannot record"):
        torch.jit.trace(lambda x: aa.attention(x, x, x), x)


def test_vmap_over_what_is_checked():
    x, ids = torch.randn(2, 1, 4, 2, 8), torch.tensor([[[-1, 0, 0, -1]], [[0, 0, 0, -1]]])

    def by_ranges(x, ids):
        return aa.attention(x, x, x, mask=aa.RangeMask.from_blocks(ids))

    def by_offsets(x, offsets):
        return aa.attention(x[0], x[0], x[0], packing=aa.Packing.from_cu_seqlens(offsets))

    torch.testing.assert_close(torch.vmap(by_ranges)(x, ids), torch.stack([*map(by_ranges, x, ids)]))
    with pytest.raises(ValueError, match="vmap cannot batch a packing's offsets"):
        torch.vmap(by_offsets)(x, torch.tensor([[0, 1, 4], [0, 3, 4]]))


def test_a_cache_that_is_built_under_a_transform():
    q, k = torch.randn(2, 1, 2, 8), torch.randn(2, 6, 2, 8)

    def attend(q):
        return aa.attention(q, k, k, kv_packing=aa.Packing.from_cache([4, 3], starts=[0, 2]))

    torch.testing.assert_close(torch.func.functionalize(attend)(q), attend(q))


def test_top_k_blocks_of_meta_tensors():
    x = torch.empty(1, 8, 2, 8, device="meta")
    assert aa.topk_block_mask(x, x, block_size=2).grid.shape == (1, 2, 4, 4)
