"""Every backend against the oracle, option by option."""

import pytest
import torch

import anyattn as aa
from tests import oracle
from tests.harness import BACKENDS, HALF, assert_close, attend, check, compare, device_for, inputs

pytestmark = [pytest.mark.parametrize("backend", BACKENDS), pytest.mark.usefixtures("poisoned")]

BANDS = {
    "full": {},
    "causal": {"causal": True},
    "top_left": {"causal": "top_left"},
    "causal_window": {"causal": True, "window": (37, None)},
    "window": {"window": (20, 70)},
    "left_window": {"window": (9, None)},
}


@pytest.mark.parametrize("band", BANDS)
@pytest.mark.parametrize("lengths", [(131, 131), (40, 150), (150, 40)], ids=str)
def test_dense(backend, band, lengths):
    check(backend, *inputs(device_for(backend), (2, lengths[0]), (2, lengths[1]), heads=2, kv_heads=1), **BANDS[band])


@pytest.mark.parametrize("band", BANDS)
@pytest.mark.parametrize("kv_lengths", [None, [70, 3, 0, 140, 1]], ids=["self", "cross"])
def test_packed(backend, band, kv_lengths):
    lengths = [1, 0, 64, 133, 17]
    tensors = inputs(device_for(backend), (sum(lengths),), (sum(kv_lengths or lengths),), heads=2, kv_heads=1)
    check(backend, *tensors, lengths=lengths, kv_lengths=kv_lengths, **BANDS[band])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("size", [64, 128])
def test_dtypes(backend, dtype, size):
    check(backend, *inputs(device_for(backend), (1, 150), size=size, dtype=dtype), causal=True)


@pytest.mark.parametrize("scale", [0.3, 0.0, -0.2])
def test_scale(backend, scale):
    check(backend, *inputs(device_for(backend), (1, 70)), scale=scale, causal=True)


@pytest.mark.parametrize("packed", [False, True])
def test_lse(backend, packed):
    q, k, v = inputs(device_for(backend), (90,) if packed else (2, 45), (70,) if packed else (2, 35))
    lengths = {"lengths": [50, 40], "kv_lengths": [10, 60]} if packed else {}
    packings = dict(zip(("packing", "kv_packing"), map(aa.Packing.from_lengths, lengths.values())))
    _, lse = attend(backend, q, k, v, causal=True, return_lse=True, **packings)
    assert lse.dtype == torch.float32
    exact = oracle.attention(q.double(), k.double(), v.double(), causal=True, **lengths)[1]
    torch.testing.assert_close(lse.double(), exact, atol=2e-3, rtol=0)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("option", ["softcap", "sinks", "alibi", "alibi_per_sequence", "lse_grad", "all"])
def test_score_options(backend, option, packed):
    device = device_for(backend)
    options = {
        "softcap": {"softcap": 1.5},
        "sinks": {"sinks": torch.randn(4, device=device) + 2},
        "alibi": {"alibi_slopes": torch.rand(4, device=device) / 4},
        "alibi_per_sequence": {"alibi_slopes": torch.rand(2, 4, device=device) / 4},
        "lse_grad": {"lse_grad": True},
    }
    options["all"] = {name: value for one in options.values() for name, value in one.items()} | {"window": (50, 0)}
    tensors = inputs(device, (100,), (120,)) if packed else inputs(device, (2, 70), (2, 50))
    lengths = {"lengths": [70, 30], "kv_lengths": [50, 70]} if packed else {}
    check(backend, *tensors, causal=True, **lengths, **options[option])


SCORE_SHAPES = [(2, 2, 70, 140), (2, 1, 70, 140), (1, 2, 70, 140), (2, 1, 1, 140), (1, 2, 70, 1), (70, 140), (140,)]


@pytest.mark.parametrize("shape", SCORE_SHAPES, ids=str)
def test_mask(backend, shape):
    device = device_for(backend)
    mask = torch.rand(shape, device=device) < 0.7
    if shape[-1] > 1:
        mask[..., :64], mask[..., 128:] = True, False
    check(backend, *inputs(device, (2, 70), (2, 140), heads=2, kv_heads=1), mask=mask)


@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("shape", SCORE_SHAPES, ids=str)
def test_bias(backend, shape, learned):
    device = device_for(backend)
    bias = torch.randn(shape, device=device)
    if shape[-1] > 1:
        bias[..., :64], bias[..., 128:] = 0, -torch.inf
    tensors = inputs(device, (2, 70), (2, 140), heads=2, kv_heads=1)
    check(backend, *tensors, bias=bias.to(HALF).requires_grad_(learned))


@pytest.mark.parametrize("lengths", [(48, 80), (35, 70)], ids=str)
def test_a_learned_bias_shared_by_a_batch(backend, lengths):
    device = device_for(backend)
    bias = torch.randn(2, *lengths, device=device, dtype=HALF, requires_grad=True)
    check(backend, *inputs(device, (4, lengths[0]), (4, lengths[1]), heads=2, kv_heads=1), bias=bias, causal=True)


@pytest.mark.parametrize("shape", [(2, 9, 21), (1, 1, 21)], ids=str)
def test_a_learned_bias_shared_by_many_small_windows(backend, shape):
    device = device_for(backend)
    bias = torch.randn(shape, device=device, dtype=HALF, requires_grad=True)
    check(backend, *inputs(device, (17, 9), (17, 21), heads=2, kv_heads=1), bias=bias)


@pytest.mark.parametrize("block_size", [(128, 128), (128, 64), (24, 50)], ids=str)
@pytest.mark.parametrize("composed", [False, True])
def test_block_mask(backend, block_size, composed):
    device = device_for(backend)
    grid = torch.rand(1, 2, -(-150 // block_size[0]), -(-200 // block_size[1]), device=device) < 0.6
    others = {"causal": True, "mask": torch.rand(200, device=device) < 0.8} if composed else {}
    tensors = inputs(device, (1, 150), (1, 200), heads=2, kv_heads=1)
    check(backend, *tensors, block_mask=aa.BlockMask(grid, block_size), **others)


def test_every_dense_option_at_once(backend):
    device = device_for(backend)
    check(
        backend,
        *inputs(device, (2, 70), (2, 90), value_size=24),
        causal=True,
        window=(60, 0),
        mask=torch.rand(2, 1, 70, 90, device=device) < 0.8,
        bias=torch.randn(1, 4, 70, 90, device=device, requires_grad=True),
        alibi_slopes=torch.rand(4, device=device) / 8,
        softcap=3.0,
        sinks=torch.randn(4, device=device),
        lse_grad=True,
    )


@pytest.mark.parametrize("extras", [False, True])
def test_shared_prefixes_equal_repeated_prompts(backend, extras):
    device = device_for(backend)
    prompts, responses = [140, 0, 3], [[5, 70, 0], [9], [2, 4]]
    options = {"window": (90, 0), "alibi_slopes": torch.rand(2, device=device) / 8} if extras else {}

    def definition(q, k, v):
        outs, start = [], 0
        for prompt, group in zip(prompts, responses):
            shared, start = list(range(start, start + prompt)), start + prompt
            for own, length in [(0, 0), *((prompt, length) for length in group)]:
                tokens, start = shared + list(range(start, start + length)), start + length
                row = (x[tokens][None] for x in (q, k, v))
                outs.append(oracle.attention(*row, causal=True, **options)[0][0, own:])
        return torch.cat(outs), torch.zeros(())

    packing = aa.Packing.from_groups(prompts, responses)
    tensors = inputs(device, (packing.total,), heads=2, kv_heads=1)
    compare(lambda *x: (attend(backend, *x, packing=packing, causal=True, **options), None), definition, tensors)


@pytest.mark.parametrize("packed_queries", [False, True])
def test_padded_cache(backend, packed_queries):
    q, k, v = inputs(device_for(backend), (3, 2), (3, 100))
    lengths, starts = [70, 0, 5], [11, 0, 95]
    options = {"kv_packing": aa.Packing.from_cache(lengths, starts=starts), "causal": True}

    def ours(q, k, v):
        if not packed_queries:
            return attend(backend, q, k, v, **options), None
        out = attend(backend, q.flatten(0, 1), k, v, packing=aa.Packing.from_lengths([2, 2, 2]), **options)
        return out.view(q.shape), None

    def definition(q, k, v):
        k, v = (torch.cat([x[b, s : s + n] for b, (s, n) in enumerate(zip(starts, lengths))]) for x in (k, v))
        out, lse = oracle.attention(q.flatten(0, 1), k, v, lengths=[2, 2, 2], kv_lengths=lengths, causal=True)
        return out.view(q.shape), lse

    compare(ours, definition, [q, k, v])


@pytest.mark.parametrize("page_size", [16, 100])
def test_paged_cache(backend, page_size):
    q, k, v = inputs(device_for(backend), (2, 3), (12, page_size))
    table, lengths = torch.tensor([[7, 2, 9, 4, 0], [7, 5, -1, -1, -1]]), [4 * page_size + 3, page_size + 1]
    out = attend(backend, q, k, v, kv_packing=aa.Packing.from_cache(lengths, block_table=table), causal=True)
    k, v = (torch.cat([x[pages].flatten(0, 1)[:n] for pages, n in zip(table, lengths)]) for x in (k, v))
    exact, plain = (
        oracle.attention(
            *(x.to(dtype) for x in (q.flatten(0, 1), k, v)), lengths=[3, 3], kv_lengths=lengths, causal=True
        )
        for dtype in (torch.float64, HALF)
    )
    assert_close(out.flatten(0, 1), exact[0], plain[0])


@pytest.mark.parametrize("sinks", [False, True])
def test_few_queries_against_many_keys(backend, sinks):
    device = device_for(backend)
    options = {"sinks": torch.randn(2, device=device) + 6} if sinks else {}
    check(backend, *inputs(device, (1, 2), (1, 1300), heads=2, kv_heads=1), causal=True, **options)
