"""The `cpu` backend's own paths, at the sizes that reach them, against `reference` in float64."""

import random

import pytest
import torch

import anyattn as aa
from anyattn.backends import cpu
from anyattn.backends.common import pieces
from anyattn.backends.cpu import cut, onednn, short, sparse, tiles, whole
from anyattn.core import profile
from anyattn.dispatch.padding import host_rows
from tests.harness import check, compare, inputs

CPU = torch.device("cpu")


def agree(tensors, learned=(), lse_grad=False, **options):
    def on(backend):
        def run(q, k, v, *extra):
            torch.manual_seed(1)  # both drop the same weights
            results = aa.attention(q, k, v, backend=backend, return_lse=lse_grad, **options | dict(zip(learned, extra)))
            return results if lse_grad else (results, None)

        return run

    extra = [options[name] for name in learned]
    compare(on("cpu"), on("reference"), [*tensors, *extra], ["dq", "dk", "dv", *learned], lse_grad)


def specialized(*tensors, **options):
    return cpu.backend.specialized(aa.core.describe.describe(*tensors, **options))


def set_thresholds(monkeypatch, **values):
    monkeypatch.setitem(profile._active, CPU, profile.active(CPU).updated(profile.Profile(thresholds=values)))


def shrink_tiles(monkeypatch, with_onednn):
    """Whichever processor this is. It returns the shapes that oneDNN is given."""
    shapes, product = set(), onednn.product

    def recorded(a, b):
        assert len(a) == len(b) == 1 and (b.is_contiguous() or b.mT.is_contiguous())
        shapes.add((*a.shape[1:], b.shape[2]))
        return product(a, b) if torch.backends.mkldnn.is_available() else a @ b

    monkeypatch.setattr(onednn, "product", recorded)
    for name, value in {"TILE_ROWS": 128, "_TILE_KEYS": 96, "_STEP": 16}.items():
        monkeypatch.setattr(tiles, name, value)
    monkeypatch.setattr(cut, "_NARROW", 1)
    set_thresholds(monkeypatch, onednn=with_onednn, onednn_work=1, cutting_work=1, folding_work=1, strip_elements=1)
    return shapes


@pytest.mark.parametrize("seed", range(40))
def test_any_options_on_any_pieces(seed, monkeypatch):
    """With the thresholds shrunk, small calls are cropped, tiled and folded as large ones are."""
    rng = random.Random(seed)
    shrink_tiles(monkeypatch, rng.random() < 0.5)
    monkeypatch.setattr(pieces, "_WORTH_CROPPING", rng.choice([1, 2**30]))
    set_thresholds(monkeypatch, long_causal=rng.choice([100, 2**30]))
    monkeypatch.setattr(short, "_MOST_KEPT", rng.choice([0, 8]))
    set_thresholds(monkeypatch, strip_elements=rng.choice([1, 1, 2**30]))
    monkeypatch.setattr(cut, "_NARROW", rng.choice([1, 1, 32]))
    monkeypatch.setattr(torch, "get_num_threads", lambda threads=rng.choice([1, 2, 64]): threads)  # noqa: B008
    for _ in range(4):
        heads, kv_heads = rng.choice([(2, 2), (4, 1), (6, 2)])
        shape = {"heads": heads, "kv_heads": kv_heads, "size": 8, "value_size": rng.choice([8, 5])}
        shape["dtype"] = rng.choice([torch.float32, torch.float64])
        options = {
            "causal": rng.choice([False, True, "top_left"]),
            "window": rng.choice([None, None, (30, 0), (3, 170), (None, 40), (400, None)]),
            "softcap": rng.choice([None, None, 2.0, 1e4]),
            "sinks": rng.choice([None, None, torch.randn(heads)]),
            "alibi_slopes": rng.choice([None, None, None, torch.rand(heads) / 8]),
        }
        if (layout := rng.random()) < 0.15:
            lengths, starts = rng.choices([0, 9, 200], k=3), rng.choices([0, 0, 7], k=3)
            options["kv_packing"] = aa.Packing.from_cache(lengths, starts=starts)
            tensors = inputs(CPU, (3, rng.choice([1, 130])), (3, 210), **shape)
        elif layout < 0.5:
            lengths = [rng.choices([0, 1, 3, 3, 3, 40, 260], k=9) for _ in range(2)]
            packings = list(map(aa.Packing.from_lengths, lengths[: rng.randint(1, 2)]))
            options |= {"packing": packings[0], "kv_packing": packings[-1]}
            tensors = inputs(CPU, (packings[0].total + 2,), (packings[-1].total + 1,), **shape)
        else:
            rows, keys = rng.choice([1, 40, 260]), rng.choice([1, 40, 260])
            mask, bias = ([rng.choice([1, size, size]) for size in (2, heads, rows, keys)] for _ in range(2))
            kept = torch.rand(mask[0], 1, 1, mask[3]) < rng.choice([0.0, 0.3, 0.95])
            options["mask"] = rng.choice([None, kept, kept & (torch.rand(mask) < 0.8)])
            options["bias"] = rng.choice([None, torch.randn(bias)])
            tensors = inputs(CPU, (2, rows), (2, keys), **shape)
        learned = [name for name in ("bias", "sinks") if options.get(name) is not None and rng.random() < 0.5]
        print(shape, {name: getattr(value, "shape", value) for name, value in options.items()}, learned)
        agree(tensors, learned, rng.random() < 0.3, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("heads, kv_heads", [(2, 2), (4, 2), (7, 1), (12, 1)])
@pytest.mark.parametrize("causal", [False, True, "top_left"])
def test_onednn_tiles(causal, heads, kv_heads, dtype, monkeypatch):
    shapes = shrink_tiles(monkeypatch, True)
    tensors = inputs(CPU, (470,), (500,), heads=heads, kv_heads=kv_heads, size=8, dtype=dtype)
    check("cpu", *tensors, lengths=[211, 9, 100, 150], kv_lengths=[211, 9, 200, 80], causal=causal)
    assert shapes


@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo(torch.float32).min])
def test_onednn_tiles_that_a_bias_hides(hidden, monkeypatch):
    """Whole rows, and all of a row's first or last tile."""
    shapes, bias = shrink_tiles(monkeypatch, True), torch.randn(1, 2, 130, 200)
    bias[:, :, :5], bias[:, :, 5:10, :96], bias[:, :, 10:15, 96:] = hidden, hidden, hidden
    agree(inputs(CPU, (2, 130), (2, 200), heads=2, size=8, dtype=torch.float32), ["bias"], bias=bias)
    assert shapes


def test_onednn_tiles_do_not_depend_on_neighbours(monkeypatch):
    shapes, tensors = shrink_tiles(monkeypatch, True), inputs(CPU, (300,), size=16, dtype=torch.float32)

    def last_sequence(lengths):
        qkv = [x[-sum(lengths) :].clone().requires_grad_() for x in tensors]
        out = aa.attention(*qkv, packing=aa.Packing.from_lengths(lengths), causal=True, deterministic=True)
        return [x[-lengths[-1] :] for x in (out, *torch.autograd.grad(out.square().sum(), qkv))]

    assert all(map(torch.equal, last_sequence([203]), last_sequence([7, 90, 203]))) and shapes


@pytest.mark.parametrize("causal", [False, True])
def test_new_lengths_give_onednn_no_new_shapes(causal, monkeypatch):
    shapes = shrink_tiles(monkeypatch, True)
    for length in range(100, 400, 7):
        q, k, v = (x.requires_grad_() for x in inputs(CPU, (1, length), heads=2, kv_heads=1, size=8, dtype=torch.float))
        aa.attention(q, k, v, causal=causal, backend="cpu").sum().backward()
    assert shapes and all(side == 8 or side in (16, 32, 48, 64, 80, 96, 128) for shape in shapes for side in shape)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kv_heads", [4, 2])
@pytest.mark.parametrize("causal", [False, True])
def test_short_sequences(causal, kv_heads, dtype, monkeypatch):
    used, backward = [], short.Short.backward
    monkeypatch.setattr(short.Short, "backward", lambda *given: used.append(given[2].saved) or backward(*given))
    set_thresholds(monkeypatch, part_work=0)
    monkeypatch.setattr(short, "_CACHED_BYTES", 1 if causal else 2**30)
    lengths = [33, 0, 1, 200, 33]
    check("cpu", *inputs(CPU, (267,), kv_heads=kv_heads, value_size=24, dtype=dtype), lengths=lengths, causal=causal)
    assert used and all(used)


@pytest.mark.parametrize("seed", range(30))
def test_short_sequences_with_a_soft_cap_or_a_learned_bias(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(short, "_PART_ELEMENTS", rng.choice([1, 8000, 2**30]))
    monkeypatch.setattr(short, "_CACHED_BYTES", rng.choice([1, 2**30]))
    heads, kv_heads = rng.choice([(1, 1), (4, 4), (4, 1), (6, 2)])
    shape = {"heads": heads, "kv_heads": kv_heads, "size": 16, "value_size": rng.choice([16, 5])}
    shape["dtype"] = rng.choice([torch.float64, torch.float32, torch.bfloat16])
    options = {"causal": rng.random() < 0.5, "softcap": rng.choice([2.0, 50.0])}
    if seed % 3 == 0:
        tensors, lengths = inputs(CPU, (50,), **shape), [20, 0, 29, 1]
        assert type(specialized(*tensors, packing=aa.Packing.from_lengths(lengths), **options)) is short.Short
        check("cpu", *tensors, lengths=lengths, **options)
        return
    keys = 30 if options["causal"] else 17
    bias = torch.randn([rng.choice([1, size, size]) for size in (5, heads, 30)] + [keys], dtype=shape["dtype"])
    options |= {"bias": bias.requires_grad_(), "softcap": rng.choice([None, 2.0])}
    tensors = inputs(CPU, (5, 30), (5, keys), **shape)
    assert type(specialized(*tensors, **options)) is short.Short
    check("cpu", *tensors, **options)


@pytest.mark.parametrize("seed", range(16))
def test_short_sequences_drop_the_weights_that_reference_does(seed):
    rng = random.Random(seed)
    heads, kv_heads = rng.choice([(1, 1), (4, 4), (4, 1), (6, 2)])
    shape = {"heads": heads, "kv_heads": kv_heads, "size": 16, "value_size": rng.choice([16, 5])}
    packing = aa.Packing.from_lengths([9, *rng.choices([0, 1, 7, 30], k=seed % 5)])
    q, k, v = inputs(CPU, (packing.total,), dtype=rng.choice([torch.float64, torch.float32, torch.half]), **shape)
    options = {"causal": rng.random() < 0.5, "softcap": rng.choice([None, 2.0]), "dropout": rng.choice([0.1, 0.6])}
    assert type(specialized(q, k, v, packing=packing, **options)) is short.Short
    agree([q, k, v], packing=packing, scale=rng.choice([None, None, 40.0]), **options)  # 40 is out of its range


@pytest.mark.parametrize("seed", range(24))
def test_an_additive_padding_mask_is_cropped_unless_it_hides_a_whole_row(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(pieces, "_WORTH_CROPPING", 1)
    dtype, lengths = rng.choice([torch.float32, torch.bfloat16]), [20, rng.randint(1, 30), seed % 3 and 7]
    hidden = torch.arange(40) >= torch.tensor(lengths)[:, None, None, None]
    hidden = rng.choice([hidden, hidden.flip(3), hidden[..., torch.randperm(40)]])
    bias = torch.randn(3, rng.choice([1, 4]), 1, 40, dtype=dtype).masked_fill(hidden, torch.finfo(dtype).min)
    tensors = inputs(CPU, (3, 25), (3, 40), kv_heads=rng.choice([4, 2]), size=8, dtype=dtype)
    call = aa.core.describe.describe(*tensors, bias=bias)
    assert len(list(pieces.pieces(call, cut.backend.operator(call)))) == (3 if all(lengths) else 1)
    agree(tensors, rng.choice([[], ["bias"]]), rng.random() < 0.3, bias=bias, causal=rng.random() < 0.2)


@pytest.mark.parametrize("value", [-torch.inf, torch.finfo(torch.float32).min, -200.0, 200.0])
@pytest.mark.parametrize("row", [0, 2])
def test_a_learned_bias_that_takes_a_short_row_out_of_range(row, value, monkeypatch):
    monkeypatch.setattr(short, "_PART_ELEMENTS", 1)
    bias = torch.randn(3, 2, 20, 20)
    bias[row, 1, 7] = value
    agree(inputs(CPU, (3, 20), heads=2, size=8, dtype=torch.float32), ["bias"], bias=bias)


@pytest.mark.parametrize("token", [5, 80])
@pytest.mark.parametrize("shift", [0, 55, -55, 95, -95])
def test_short_sequences_with_large_scores(shift, token, monkeypatch):
    """One query's scores all move by `shift`. Beyond float32's range of exp, another path serves."""
    set_thresholds(monkeypatch, part_work=0)
    q, k, v = inputs(CPU, (100,), dtype=torch.float32)
    q[..., 0], k[..., 0], q[token, :, 0] = 0, 8, shift
    call = aa.core.describe.describe(q, k, v, packing=aa.Packing.from_lengths([60, 40]), causal=True)
    assert (cpu.backend.forward(call._replace(training=True)).saved is None) == (abs(shift) > 60)
    ours, exact = (aa.backends.registry.backends()[name].forward(call).lse for name in ("cpu", "reference"))
    torch.testing.assert_close(ours, exact)
    check("cpu", q, k, v, lengths=[60, 40], causal=True)


@pytest.mark.parametrize("seed", range(24))
def test_small_sequences_one_call_each(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1 + seed % 2 * 7)  # many threads repeat the key heads
    heads, kv_heads = rng.choice([(1, 1), (2, 2), (4, 1), (6, 2)])
    dtype = rng.choice([torch.float64, torch.float32, torch.bfloat16])
    lengths = [5, *rng.choices([0, 1, 2, 17, 40], k=rng.choice([0, 6]))]
    tensors = inputs(CPU, (sum(lengths),), heads=heads, kv_heads=kv_heads, size=8, dtype=dtype)
    innermost = rng.randrange(3)
    q, k, v = (x.transpose(innermost, 2).contiguous().transpose(innermost, 2) for x in tensors)
    options = {"causal": rng.random() < 0.5} | rng.choice([{}, {"sinks": torch.randn(heads)}])
    assert type(specialized(q, k, v, packing=aa.Packing.from_lengths(lengths), **options)) is whole.Packed
    check("cpu", q, k, v[..., : rng.choice([5, 8])], lengths=lengths, lse_grad=rng.random() < 0.5, **options)


@pytest.mark.parametrize("seed", range(16))
def test_small_sequences_with_keys_of_their_own_and_spare_tokens(seed):
    rng = random.Random(seed)
    lengths, kv_lengths = ([0, *rng.choices([1, 2, 17, 40], k=1 + seed % 4)] for _ in range(2))
    totals = [(sum(own) + rng.choice([0, 3]),) for own in (lengths, kv_lengths)]
    q, k, v = inputs(CPU, *totals, kv_heads=rng.choice([1, 4]), size=8, dtype=rng.choice([torch.float, torch.half]))
    q[sum(lengths) :], k[sum(kv_lengths) :], v[sum(kv_lengths) :] = torch.nan, torch.nan, torch.nan
    options = {"causal": rng.choice([False, "top_left"])} | rng.choice([{}, {"sinks": torch.randn(4)}])
    options |= {"packing": aa.Packing.from_lengths(lengths), "kv_packing": aa.Packing.from_lengths(kv_lengths)}
    assert type(specialized(q, k, v, **options)) is whole.Packed
    agree([q, k, v], lse_grad=rng.random() < 0.5, **options)


@pytest.mark.parametrize("seed", range(24))
def test_a_small_dense_call_is_one_call(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1 + seed % 2 * 7)
    heads, kv_heads = rng.choice([(1, 1), (2, 2), (4, 1), (6, 2)])
    dtype = rng.choice([torch.float64, torch.float32, torch.bfloat16])
    rows, keys, options = rng.choice(
        [(1, 9, {"causal": True}), (5, 9, {}), (9, 5, {"causal": "top_left"}), (30, 30, {"window": (3, 1)})]
    )
    tensors = inputs(CPU, (2, rows), (2, keys), heads=heads, kv_heads=kv_heads, size=8, dtype=dtype)
    innermost = rng.randrange(4)
    q, k, v = (x.transpose(innermost, 3).contiguous().transpose(innermost, 3) for x in tensors)
    options |= rng.choice([{}, {"sinks": torch.randn(heads)}])
    assert type(specialized(q, k, v, **options)) is whole.Dense
    check("cpu", q, k, v[..., : rng.choice([5, 8])], lse_grad=rng.random() < 0.5, **options)


@pytest.mark.parametrize("garbage", [0.0, 3e38, torch.inf, torch.nan])
@pytest.mark.parametrize("spoiled", ["k", "v"])
@pytest.mark.parametrize("seed", range(6))
def test_a_short_cache_is_one_call_whatever_its_free_places_hold(seed, spoiled, garbage):
    rng = random.Random(seed)
    lengths = [70, *rng.choices([1, 15, 16, 33, 69], k=2)]
    rows, options = rng.choice([(1, {"causal": True}), (3, {}), (1, {"sinks": torch.randn(4)})])
    options["kv_packing"] = aa.Packing.from_cache(lengths)
    q, k, v = inputs(CPU, (3, rows), (3, 80), kv_heads=rng.choice([2, 4]), size=8, dtype=torch.float32)
    {"k": k, "v": v}[spoiled][1, rng.randrange(lengths[1], 70), 1, 3] = garbage
    assert type(specialized(q, k, v, **options)) is whole.Cached
    agree([q, k, v], lse_grad=True, **options)


@pytest.mark.parametrize("garbage", [2.0**19, 3e38, -torch.inf, torch.inf, torch.nan])
@pytest.mark.parametrize("spoiled", ["k", "v", "bias"])
def test_what_a_mask_hides_changes_no_bit(spoiled, garbage):
    q, k, v = inputs(CPU, (2, 20), size=8, dtype=torch.float32)
    given, mask = {"q": q, "k": k, "v": v, "bias": torch.randn(1, 4, 20, 20)}, torch.arange(20) != 7

    def results():
        leaves = {name: x.clone().requires_grad_() for name, x in given.items()}
        out = aa.attention(**leaves, mask=mask, backend="cpu")
        return out, *torch.autograd.grad(out.square().sum(), list(leaves.values()))

    clean = results()
    given[spoiled].select(3 if spoiled == "bias" else 1, 7).fill_(garbage)
    assert all(map(torch.equal, results(), clean))


def test_a_small_packed_output_can_be_edited_in_place():
    q, k, v = (x.requires_grad_() for x in inputs(CPU, (9,), size=8, dtype=torch.float32))
    out = aa.attention(q, k, v, packing=aa.Packing.from_lengths([4, 5]))
    assert torch.equal(2 * out, out.mul_(2))


@pytest.mark.filterwarnings("error")
def test_dropout_under_vmap_drops_other_weights_for_each_sample():
    x = inputs(CPU, (1, 9), size=8, dtype=torch.float32)[0].expand(2, -1, -1, -1, -1)
    first, second = torch.vmap(lambda x: aa.attention(x, x, x, dropout=0.3), randomness="different")(x)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("longest_whole", [1, 160])
@pytest.mark.parametrize("shape", [(2, 9, 13), (117,), (120,)], ids=["dense", "packed", "with_spare_tokens"])
def test_a_small_neighborhood_whole_or_in_cells(shape, longest_whole, monkeypatch):
    monkeypatch.setattr(pieces, "SHORT", longest_whole)
    options = {"dilation": (2, 1), "grids": None if len(shape) == 3 else [(9, 13)]}

    def on(backend):
        return lambda *qkv: (aa.neighborhood_attention(*qkv, (3, 4), backend=backend, **options), None)

    compare(on("cpu"), on("reference"), inputs(CPU, shape, size=8, dtype=torch.float32))


def test_small_sequences_of_one_length_share_a_call_and_none_is_padded():
    lengths = [3, 5, 3, 90, 3, 5, 5, 3]
    call = aa.core.describe.describe(*inputs(CPU, (117,), size=8), packing=aa.Packing.from_lengths(lengths))
    operator = pieces.Operator(torch.float32, cut.backend.prefers_flag)
    shapes = [call.q[None][piece.queries].shape[:2] for piece in pieces.pieces(call, operator)]
    assert sorted(shapes) == [(1, 90), (3, 5), (4, 3)]


@pytest.mark.parametrize("shape", [(2, 4, 70, 70), (1, 4, 70, 70), (2, 1, 1, 70)], ids=str)
def test_a_learned_bfloat16_bias(shape):
    bias = torch.randn(shape, dtype=torch.bfloat16, requires_grad=True)
    check("cpu", *inputs(CPU, (2, 70), dtype=torch.bfloat16), bias=bias)


@pytest.mark.parametrize("options", [{"causal": True}, {"window": (100, 0)}, {"mask": torch.arange(600) < 200}])
def test_long_bfloat16(options):
    check("cpu", *inputs(CPU, (1, 600), dtype=torch.bfloat16), **options)


@pytest.mark.parametrize("options", [{}, {"causal": "top_left"}, {"mask": torch.arange(40) < 25}])
def test_many_bfloat16_queries_on_few_keys(options):
    check("cpu", *inputs(CPU, (1, 800), (1, 40), dtype=torch.bfloat16), **options)


@pytest.mark.parametrize("options", [{}, {"softcap": 2.0, "sinks": torch.ones(4), "lse_grad": True}])
@pytest.mark.parametrize("shared", [(2, 4), (1, 4), (2, 1)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_sparse_blocks_are_gathered(dtype, shared, options, monkeypatch):
    monkeypatch.setattr(sparse, "_FEWEST_SCORES", 1)
    grid = torch.rand(*shared, 4, 6) < 0.4
    grid[:, :, 1], grid[0, 0, 2] = False, False
    tensors = inputs(CPU, (2, 130), (2, 111), size=8, value_size=5, dtype=dtype)
    blocks = aa.BlockMask(grid, (40, 20))
    assert sparse.serves(aa.core.describe.describe(*tensors, block_mask=blocks))
    check("cpu", *tensors, block_mask=blocks, **options)


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"softcap": 2.0}], ids=str)
def test_tokens_that_share_their_memory(options):
    q, k, v = inputs(CPU, (2, 200), heads=2, dtype=torch.float32)
    agree([q[:, :1].expand_as(q), k, v[:, :1].expand_as(v)], **options)
    agree([q, k[:, :1].expand_as(k), v], **options)


@pytest.mark.parametrize("dtype, width", [(torch.float32, 129), (torch.bfloat16, 768), (torch.bfloat16, 301)], ids=str)
@pytest.mark.parametrize("least", [0, -1], ids=["no_holes", "holes"])
def test_rows_from_main_memory_keep_every_bit(least, dtype, width, monkeypatch):
    monkeypatch.setattr(host_rows, "_UNCACHED_BYTES", 1)
    x, index = torch.randint(256, (300, width * dtype.itemsize), dtype=torch.uint8), torch.arange(least, 300, 3)
    out = host_rows.gather_rows(x.view(dtype), 1, index, None)
    assert torch.equal(out.view(torch.uint8), x[index] * (index >= 0)[:, None])


@pytest.mark.parametrize("seed", range(40))
def test_rows_move_alike_as_elements_and_as_words(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(host_rows, "_CACHED_BYTES", rng.choice([1, 2**30]))
    dtype = rng.choice([torch.bool, torch.bfloat16, torch.float32, torch.int64])
    trailing, skipped = rng.choice([(), (1,), (3,), (8,), (2, 64), (5, 3)]), rng.choice([0, 1, 4])
    x = torch.randint(2, (3, 7 + skipped, *trailing)).to(dtype)[:, skipped:]
    x = x.transpose(0, -1).contiguous().transpose(0, -1) if rng.random() < 0.3 else x
    mask = torch.rand(3, 7) < 0.6
    packing = aa.Packing.from_mask(mask, capacity=rng.choice([None, 21]))
    for elements in (1, 2**30):
        monkeypatch.setattr(host_rows, "_WORTH_WORDS", elements)
        tokens = aa.unpad(x, packing)
        assert torch.equal(tokens[: mask.sum()], x[mask]) and not tokens[mask.sum() :].any()
        assert torch.equal(aa.pad(tokens, packing), x * mask.view(3, 7, *[1] * len(trailing)))
