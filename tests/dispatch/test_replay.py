"""A repeated call is replayed from a recording, and must give what a fresh one gives."""

import copy
import gc
import random
import threading
import weakref
from collections import Counter

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import anyattn as aa
from anyattn.backends import registry
from anyattn.core.describe import describe
from anyattn.core.memo import decisions
from anyattn.dispatch import autograd, replay
from anyattn.shims.flash_attn import flash_attn_with_kvcache
from anyattn.shims.flash_attn.ops.triton.cross_entropy import cross_entropy_loss
from tests.backends.test_memory import PeakBytes
from tests.harness import DEVICE, HALF, device_for, inputs

pytest.importorskip("triton")

from anyattn.kernels import launch, recording

ON_GPU = DEVICE.type == "cuda"
pytestmark = pytest.mark.skipif(not ON_GPU and launch.TRITON_VERSION != (3, 6), reason="the stand-in is 3.6's driver")


@pytest.fixture
def bare():
    return True


@pytest.fixture(autouse=True)
def driver(monkeypatch, bare):
    device_for("triton")
    if not ON_GPU:
        from tests.stand_ins import driver

        return driver.install(monkeypatch, bare)
    if not bare:
        monkeypatch.setattr(launch, "_bare_start", lambda *given: None)
        monkeypatch.setattr(launch, "_runners", {})


@pytest.fixture
def fresh_passes(monkeypatch):
    """Counts the passes that were not replayed."""
    counts = Counter()
    for backend in (registry.backends()[name] for name in ("triton", "hopper")):
        for name in ("forward", "backward"):
            real = getattr(type(backend), name)
            monkeypatch.setattr(
                type(backend), name, lambda *given, real=real, name=name: counts.update([name]) or real(*given)
            )
    return counts


def leaves(*tokens, heads=2, kv_heads=1, size=16):
    return [x.requires_grad_() for x in inputs(DEVICE, tokens, heads=heads, kv_heads=kv_heads, size=size)]


def step(tensors, attention=aa.attention, **options):
    """The results, and the gradient of every tensor that needs one."""
    torch.manual_seed(1)
    results = attention(*tensors, **{"backend": "triton"} | options)
    results = results if isinstance(results, tuple) else (results,)
    given = [x for x in (*tensors, *options.values()) if getattr(x, "requires_grad", False)]
    if not results[0].requires_grad:
        return results
    return *results, *torch.autograd.grad(results, given, [x.detach().nan_to_num(0, 0, 0).cos() for x in results])


def assert_as_fresh(tensors, **options):
    got = step(tensors, **options)
    kept = dict(decisions)
    decisions.clear()
    expected = step(tensors, **options)
    decisions.update(kept)
    for ours, theirs in zip(got, expected, strict=True):
        torch.testing.assert_close(ours, theirs, atol=0, rtol=0, check_stride=True)


def warm(tensors, **options):
    for _ in range(2):
        step(tensors, **options)


def laid_out(x, layout):
    if layout == "heads first":
        x = x.transpose(-2, -3).contiguous().transpose(-2, -3)
    elif layout == "unaligned":
        x = torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape)
    elif layout == "strided":
        x = torch.stack([x, x], -1)[..., 0]
    return x


def random_call(rng):
    """A function that draws tensors and options of one signature."""
    packed, size, training = rng.random() < 0.5, rng.choice([12, 16]), rng.random() < 0.8
    lengths = [rng.randint(0, 20), rng.choice([5, 70])]
    tokens = (sum(lengths),) if packed else (rng.randint(1, 2), lengths[1])
    layouts = [rng.choice(["plain", "plain", "heads first", "unaligned", "strided"]) for _ in range(3)]
    fixed = {"causal": rng.random() < 0.5, "return_lse": rng.random() < 0.3, "dropout": rng.choice([0, 0, 0.3])}
    fixed |= {"window": rng.choice([None, (3, 1)]), "packing": aa.Packing.from_lengths(lengths) if packed else None}
    extras = {
        "sinks": lambda: torch.randn(2, device=DEVICE, requires_grad=training),
        "alibi_slopes": lambda: torch.rand(2, device=DEVICE),
    }
    if not packed:
        extras["mask"] = lambda: torch.rand(lengths[1], lengths[1], device=DEVICE) < 0.7
        extras["bias"] = lambda: torch.randn(2, 1, lengths[1], device=DEVICE, requires_grad=training)
        grid = 1, 1, *[-(-lengths[1] // 16)] * 2
        extras["block_mask"] = lambda: aa.BlockMask(torch.rand(grid, device=DEVICE) < 0.7, 16)
    chosen = [name for name in extras if rng.random() < 0.3]

    def draw():
        tensors = [laid_out(x.detach(), layout) for x, layout in zip(leaves(*tokens, size=size), layouts)]
        return [x.requires_grad_(training) for x in tensors], fixed | {name: extras[name]() for name in chosen}

    return draw, training


@pytest.mark.parametrize("seed", range(16))
def test_replayed_and_fresh_calls_agree(seed, fresh_passes):
    draw, training = random_call(random.Random(seed))
    drawn = [draw() for _ in range(3)]
    with torch.inference_mode(not training and seed % 2 == 0):
        for tensors, options in drawn[:2]:
            step(tensors, **options)
        assert_as_fresh(drawn[2][0], **drawn[2][1])
    assert fresh_passes == Counter(forward=3, backward=3 * training)


@pytest.mark.parametrize("bare", [True, False])
@pytest.mark.parametrize("name", ["triton", "hopper"])
def test_descriptors_follow_their_tensors(name, monkeypatch, fresh_passes):
    if ON_GPU:
        device_for(name)
    monkeypatch.setattr("anyattn.kernels.portable.launchers._DESCRIPTOR_WIDTH", 0)

    def attention(*tensors, backend, **options):
        return autograd.run(registry.backends()[name], describe(*tensors, **options))[0]

    options = {"packing": aa.Packing.from_lengths([9, 70]), "causal": True, "deterministic": True}
    first, second = (leaves(79, heads=1, size=64) for _ in range(2))
    warm(first, attention=attention, **options)
    assert_as_fresh(second, attention=attention, **options)
    assert fresh_passes == Counter(forward=3, backward=3)


def test_inputs_that_were_one_tensor_when_recorded():
    tensors = leaves(1, 9, heads=1)
    warm(tensors[:1] * 3)
    assert_as_fresh(tensors)


@pytest.mark.parametrize("layout", ["unaligned", "heads first", "strided"])
def test_another_layout_is_another_recording(layout):
    tensors = leaves(1, 9, kv_heads=2)
    warm(tensors)
    assert_as_fresh([laid_out(x.detach(), layout).requires_grad_() for x in tensors])


def test_edited_offsets():
    tensors, packing = leaves(12), aa.Packing.from_lengths([4, 8]).to(DEVICE)
    warm(tensors, packing=packing)
    packing.cu_seqlens[1] = 9
    torch.testing.assert_close(step(tensors, packing=packing), step(tensors, packing=aa.Packing.from_lengths([9, 3])))


def test_each_packing_of_the_queries_has_its_own_recording():
    tensors, keys = leaves(12), aa.Packing.from_lengths([4, 8])
    warm(tensors, packing=aa.Packing.from_lengths([6, 6]), kv_packing=keys)
    assert_as_fresh(tensors, packing=aa.Packing.from_lengths([11, 1]), kv_packing=keys)


def test_a_new_filter_takes_effect():
    tensors, packing = leaves(12), aa.Packing.from_lengths([4, 8])
    with aa.use_backends("triton"):
        warm(tensors, packing=packing, backend=None)
        with aa.use_backends("sage"), pytest.raises(aa.BackendError):
            step(tensors, packing=packing, backend=None)


def test_modes_that_begin_after_the_recording(fresh_passes):
    tensors = [x.detach().float().requires_grad_() for x in leaves(1, 9)]
    warm(tensors)
    with torch.no_grad():
        assert not aa.attention(*tensors, backend="triton").requires_grad
    with torch.autocast(DEVICE.type, HALF):
        warm(tensors)
        assert step(tensors)[0].dtype == HALF
    before = fresh_passes["forward"]
    torch.use_deterministic_algorithms(True)
    try:
        step(tensors)
    finally:
        torch.use_deterministic_algorithms(False)
    assert fresh_passes["forward"] == before + 1


@pytest.mark.parametrize("kind", ["plain", "mask", "bias"])
def test_sdpa_repeats_a_call_with_other_tensors_and_scales(kind, fresh_passes, monkeypatch):
    monkeypatch.setattr("anyattn.dispatch.sdpa.handoff._torch_keeps_up", lambda *given: False)

    def draw():
        tensors = [x.detach().transpose(1, 2).contiguous().requires_grad_() for x in leaves(2, 9, kv_heads=2)]
        scores = torch.randn(2, 1, 1, 9, device=DEVICE, requires_grad=kind == "bias")
        return tensors, {"plain": None, "mask": (scores > 0).expand(2, 2, 9, 9), "bias": scores}[kind]

    def attention(*tensors, backend, **options):
        return aa.sdpa(*tensors, **options)

    with aa.use_backends("triton"):
        for scale in (0.5, 0.5, 0.5, 0.25):
            tensors, mask = draw()
            assert_as_fresh(tensors, attention=attention, attn_mask=mask, scale=scale)
    assert fresh_passes == Counter(forward=7, backward=7)


def test_a_replayed_sdpa_is_as_ordinary_a_tensor_as_the_first(monkeypatch):
    monkeypatch.setattr("anyattn.dispatch.sdpa.handoff._torch_keeps_up", lambda *given: False)
    tensors = [x.detach().transpose(1, 2).contiguous().requires_grad_() for x in leaves(2, 9, kv_heads=2)]

    def curvature(attention, *tensors):
        (slope,) = torch.autograd.grad(attention(*tensors).square().sum(), tensors[0], create_graph=True)
        return torch.autograd.grad(slope.sum(), tensors[1])[0].double()

    expected = curvature(lambda q, k, v: (q @ k.mT / 4).softmax(-1) @ v, *(x.double() for x in tensors))
    with aa.use_backends("triton"):
        for _ in range(3):
            torch.testing.assert_close(curvature(aa.sdpa, *tensors), expected, atol=0.2, rtol=0.1)
            assert not aa.sdpa(*tensors).zero_().any()


@pytest.mark.parametrize("layout", ["unaligned", "heads first", "strided", "expanded"])
def test_a_gradient_that_arrives_in_another_layout(layout):
    tensors = leaves(1, 9)
    warm(tensors)
    grad = torch.randn_like(tensors[0])
    other = grad[:, :1, :1].expand_as(grad) if layout == "expanded" else laid_out(grad, layout)
    grad = other.clone(memory_format=torch.contiguous_format)
    got, expected = (torch.autograd.grad(aa.attention(*tensors, backend="triton"), tensors, x) for x in (other, grad))
    torch.testing.assert_close(got, expected)


def test_training_with_a_mask_and_slopes_from_inference_mode():
    with torch.inference_mode():
        made = {"mask": torch.rand(9, 9, device=DEVICE) < 0.7, "alibi_slopes": torch.rand(2, device=DEVICE)}
    tensors = leaves(1, 9)
    warm(tensors, **made)
    torch.testing.assert_close(step(tensors, **made), step(tensors, **{name: x.clone() for name, x in made.items()}))


def test_a_neighborhood_is_replayed_and_its_neighbour_is_not(fresh_passes):
    for window in (3, 3, 3, 2):
        tensors = [x.detach().unflatten(1, (3, 4)).requires_grad_() for x in leaves(1, 12)]
        assert_as_fresh(tensors, attention=aa.neighborhood_attention, window=window)
    assert fresh_passes == Counter(forward=7, backward=7)
    with pytest.raises(TypeError, match="must be an integer"):
        step(tensors, aa.neighborhood_attention, window=2.0)


def test_sinks_that_begin_to_need_a_gradient():
    tensors, sinks = [x.detach() for x in leaves(1, 9)], torch.nn.Parameter(torch.randn(2, device=DEVICE), False)
    warm(tensors, sinks=sinks)
    assert len(step(tensors, sinks=sinks.requires_grad_())) == 2


@pytest.fixture
def programs(monkeypatch):
    """What each recording gave. All our kernels run, on the CPU too."""
    made, record = [], replay.record
    monkeypatch.setattr(replay, "record", lambda *given: made.append(record(*given)) or made[-1])
    monkeypatch.setattr(registry.backends()["triton"], "serves", lambda device: True)
    return lambda: [program is not None for _, program in made]


@pytest.mark.parametrize("name", ["triton", "reference"])
@pytest.mark.parametrize("layout", ["rows", "pages", "one length"])
def test_decoding_follows_lengths_whose_edits_leave_no_trace(layout, name, programs):
    with torch.inference_mode(), aa.use_backends(["reference", name]):
        lengths, keys = torch.tensor([5, 5] if layout == "one length" else [0, 13], device=DEVICE), leaves(2, 32)[1:]
        caches, expected = ([x.detach().clone() for x in keys] for _ in range(2))
        cos, sin = torch.rand(2, 32, 4, device=DEVICE)
        table = torch.arange(4, device=DEVICE).view(2, 2) if layout == "pages" else None
        stored = caches if table is None else [x.view(4, 16, 1, 16) for x in caches]
        for _ in range(4):
            q, k, v = (x.detach() for x in leaves(2, 1))
            given = int(lengths[0]) if layout == "one length" else lengths
            out = flash_attn_with_kvcache(q, *stored, k, v, cos, sin, given, block_table=table)
            wide = [x.double() for x in (q, *expected, k, v, cos, sin)]
            wanted, expected = flash_attn_with_kvcache(*wide, lengths.cpu()), wide[1:3]
            torch.testing.assert_close((out, *caches), (wanted, *expected), atol=0.05, rtol=0.02, check_dtype=False)
            lengths += 1
    assert programs() == [name == "triton"]


@pytest.mark.parametrize("layout", ["self", "cross", "groups"])
@pytest.mark.parametrize("offsets", ["host", "device"])
def test_a_compiled_call_follows_offsets_whose_edits_leave_no_trace(offsets, layout, programs, monkeypatch):
    if offsets == "device":
        monkeypatch.setattr("anyattn.ops.traced.on_host", lambda x: False)
    torch.compiler.reset()
    compiled, kept = torch.compile(aa.attention, backend="aot_eager", fullgraph=True), {}
    for first in (3, 5, 9, 1):
        packings = {"packing": aa.Packing.from_lengths([first, 12 - first])}
        if layout == "cross":
            packings["kv_packing"] = aa.Packing.from_lengths([11 - first, first])
        elif layout == "groups":
            packings["packing"] = aa.Packing.from_groups([first], [[1, 11 - first]])
        for name, one in packings.items():
            static = kept.setdefault(name, copy.deepcopy(one).to(DEVICE if offsets == "device" else "cpu"))
            static.cu_seqlens.data.copy_(one.cu_seqlens)
            if layout == "groups":
                static.groups.data.copy_(one.groups)
        tensors = leaves(12)
        got, expected = step(tensors, compiled, causal=True, **kept), step(tensors, causal=True, **packings)
        torch.testing.assert_close(got, expected, atol=2e-2, rtol=2e-2)
    assert offsets == "host" or programs() == [True, True]


def test_top_blocks_are_replayed(programs):
    for _ in range(3):
        q, k = torch.randint(-2, 3, (2, 1, 32, 2, 8), device=DEVICE).float()
        options = {"block_size": 4, "pinned": torch.rand(8, device=DEVICE) < 0.3}
        expected = aa.topk_block_mask(q.double(), k.double(), **options).grid
        assert torch.equal(aa.topk_block_mask(q.requires_grad_(), k, **options).grid, expected)
    assert programs() == [True]


@pytest.mark.parametrize("inplace", [False, True])
def test_the_loss_is_replayed(inplace, programs):
    for _ in range(3):
        logits, labels = torch.randn(3, 21, device=DEVICE, requires_grad=True), torch.randint(21, (3,), device=DEVICE)
        losses = (
            cross_entropy_loss(logits * 1, labels, inplace_backward=inplace)[0],
            torch.nn.functional.cross_entropy(logits, labels, reduction="none"),
        )
        torch.testing.assert_close(*[(x, torch.autograd.grad(x.sum(), logits)) for x in losses])
    assert programs() == [True, True]


def test_a_mutable_option_is_read_again():
    tensors, scale = leaves(1, 9), torch.tensor(0.5)
    warm(tensors, scale=scale)
    torch.testing.assert_close(step(tensors, scale=scale.fill_(2.0)), step(tensors, scale=2.0))


@pytest.mark.parametrize("saver", ["checkpoint", "hooks"])
def test_saved_tensors_that_come_back_elsewhere(saver):
    tensors = leaves(1, 9)
    warm(tensors)

    def attention(*tensors, **options):
        if saver == "checkpoint":
            return checkpoint(aa.attention, *tensors, use_reentrant=False, **options)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: laid_out(x.detach(), "unaligned"), lambda x: x):
            return aa.attention(*tensors, **options)

    torch.testing.assert_close(step(tensors, attention), step(tensors))


def test_another_thread_and_stream(driver):
    tensors, results = leaves(1, 9), []
    warm(tensors)
    expected = step(tensors)

    def elsewhere():
        with torch.cuda.stream(torch.cuda.Stream() if ON_GPU else None):
            results.extend(x.cpu() for x in step(tensors))

    if ON_GPU:
        torch.cuda.synchronize()
    else:
        driver.stream = 7  # which it checks in every launch
    thread = threading.Thread(target=elsewhere)
    thread.start()
    thread.join()
    torch.testing.assert_close(results, [x.cpu() for x in expected])


@pytest.mark.skipif(ON_GPU, reason="needs a driver that fails")
def test_a_kernel_that_could_not_be_loaded_is_loaded_again(driver):
    tensors, driver.failing_loads = leaves(1, 9), 1
    with pytest.raises(RuntimeError, match="out of memory"):
        step(tensors)
    torch.testing.assert_close(step(tensors), step(tensors, backend="reference"), atol=1e-2, rtol=1e-2)


def test_nothing_outlives_the_caller():
    gc.disable()
    try:
        tensors, packing = leaves(12), aa.Packing.from_lengths([4, 8])
        warm(tensors, packing=packing)
        dense, mask = leaves(1, 9), torch.ones(9, 9, dtype=torch.bool, device=DEVICE)
        warm(dense, mask=mask)
        watched = [weakref.ref(x.untyped_storage()) for x in (*tensors, *dense, mask, packing.cu_seqlens)]
        del tensors, dense, mask, packing
        assert [ref() for ref in watched] == [None] * 8
    finally:
        gc.enable()


def test_the_tables_are_bounded(monkeypatch):
    monkeypatch.setattr(replay, "_MOST_ENTRIES", 4)
    for length in range(1, 9):
        aa.attention(*leaves(1, length), backend="triton")
        assert 0 < len(replay._dense) <= 6


def test_a_program_frees_a_temporary_after_its_last_use():
    x = torch.ones(4, device=DEVICE)
    program = recording.record(lambda: (x + 1) * 2 * 3 * 4, [x], False)[1]
    other = x * 2
    with PeakBytes([other]) as memory:
        result = program(other)
    assert (result.tolist(), memory.peak) == ([72] * 4, 2 * x.nbytes)


@pytest.mark.parametrize("fault", ["reads", "holds", "hides", "counts"])
def test_work_that_a_program_cannot_repeat(fault):
    x, other = torch.ones(4, device=DEVICE), torch.ones(4, device=DEVICE)
    hidden = x.detach()
    work = {"reads": lambda: x * x.sum().item(), "holds": lambda: x + other, "hides": lambda: hidden + 1}
    results, program = recording.record(work.get(fault, x.nonzero), [x], fault != "holds")
    assert (len(results), program) == (4, None)
