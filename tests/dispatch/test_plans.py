"""A plan that is run again, on other memory, must give what a fresh one gives."""

import copy
import gc
import random
import threading
import warnings
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import anyattn as aa
from anyattn.backends import registry
from anyattn.core.describe import describe
from anyattn.dispatch import cache, routing
from anyattn.dispatch.attention import attend_call
from anyattn.shims.flash_attn import flash_attn_with_kvcache
from anyattn.shims.flash_attn.ops.triton.cross_entropy import cross_entropy_loss
from anyattn.shims.flash_attn.ops.triton.rotary import apply_rotary
from tests.harness import DEVICE, HALF, device_for, inputs

pytest.importorskip("triton")

import triton

from anyattn.kernels import launch, plan

ON_GPU = DEVICE.type == "cuda"
pytestmark = pytest.mark.skipif(
    not ON_GPU and launch.TRITON_VERSION < (3, 6), reason="the stand-in is for Triton 3.6 on"
)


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
        monkeypatch.setattr("anyattn.compat.triton_launcher._c_launcher", lambda *given: None)
        monkeypatch.setattr(launch, "_variants", {})


@pytest.fixture
def made(monkeypatch):
    """The plans that were made ready to run."""
    plans, load = [], plan.Plan.load
    monkeypatch.setattr(plan.Plan, "load", lambda self, results: plans.append(self) or load(self, results))
    return plans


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
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache, "epoch", object())
        expected = step(tensors, **options)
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
def test_repeated_and_fresh_calls_agree(seed, made):
    draw, training = random_call(random.Random(seed))
    drawn = [draw() for _ in range(3)]
    with torch.inference_mode(not training and seed % 2 == 0):
        for tensors, options in drawn[:2]:
            step(tensors, **options)
        assert_as_fresh(drawn[2][0], **drawn[2][1])
    assert len(made) == 2 * (1 + training)


@pytest.mark.parametrize("bare", [True, False])
@pytest.mark.parametrize("name", ["triton", "hopper"])
def test_descriptors_follow_their_tensors(name, monkeypatch, made):
    if ON_GPU:
        device_for(name)
    monkeypatch.setattr("anyattn.kernels.portable.launchers._DESCRIPTOR_WIDTH", 0)
    monkeypatch.setattr(chosen := registry.backends()[name], "refusal", lambda traits: None)

    def attention(*tensors, backend, **options):
        return attend_call(SimpleNamespace(backends=[chosen]), describe(*tensors, **options), name)[0]

    options = {"packing": aa.Packing.from_lengths([9, 70]), "causal": True, "deterministic": True}
    first, second = (leaves(79, heads=1, size=64) for _ in range(2))
    warm(first, attention=attention, **options)
    assert_as_fresh(second, attention=attention, **options)
    assert len(made) == 4


@pytest.mark.parametrize("layout", ["packed", "dense"])
@pytest.mark.parametrize("name", ["triton", "hopper"])
def test_other_lengths_run_on_the_same_plans(name, layout, monkeypatch, made):
    if ON_GPU:
        device_for(name)
    monkeypatch.setattr(chosen := registry.backends()[name], "refusal", lambda traits: None)

    def attention(*tensors, backend, **options):
        return attend_call(SimpleNamespace(backends=[chosen]), describe(*tensors, **options), name)[0]

    for lengths in ([9, 70], [66, 3, 5], [20, 67, 1]):
        tensors = leaves(*(sum(lengths),) if layout == "packed" else (1, sum(lengths)), heads=1, size=64)
        packing = aa.Packing.from_lengths(lengths) if layout == "packed" else None
        options = {"attention": attention, "packing": packing, "causal": True, "deterministic": True}
        step(tensors, **options)
    assert len(made) == 4
    assert_as_fresh(tensors, **options)


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_a_batch_of_a_known_size_class_is_not_described_again(dropout, monkeypatch):
    def batch(first, second):
        return leaves(first + second), {"packing": aa.Packing.from_lengths([first, second]), "dropout": dropout}

    for tensors, options in (batch(9, 8), batch(11, 10)):
        step(tensors, **options)
    tensors, options = batch(5, 20)
    with monkeypatch.context() as patch:
        patch.setattr("anyattn.dispatch.attention.describe", None)
        step(tensors, **options)
    assert_as_fresh(tensors, **options)


@pytest.mark.parametrize("packed", [False, True])
def test_a_bad_call_in_a_known_size_class_is_refused(packed):
    def batch(size, length, spare=0):
        packing = aa.Packing.from_lengths([length - 3, 3 + spare]) if packed else None
        return leaves(*(length,) if packed else (size, length)), {"packing": packing}

    with torch.no_grad():
        for tensors, options in (batch(3, 9), batch(4, 11), batch(3, 13)):
            step(tensors, **options)
        (q, k, v), options = batch(4, 12)
        for bad in [(q, k, v[1:]), (q, k[1:], v), (q, k[..., :8], v), (q, k, v.expand(*q.shape)), (q[1:], k, v)]:
            with pytest.raises(ValueError, match=r"must have|past the tensor"):
                step(bad, **options)
        if packed:
            with pytest.raises(ValueError, match="past the tensor's 12 tokens"):
                step((q, k, v), **batch(4, 12, spare=1)[1])


def test_inputs_that_were_one_tensor_when_planned():
    tensors = leaves(1, 9, heads=1)
    warm(tensors[:1] * 3)
    assert_as_fresh(tensors)


@pytest.mark.parametrize("layout", ["unaligned", "heads first", "strided"])
def test_another_layout_is_another_plan(layout):
    tensors = leaves(1, 9, kv_heads=2)
    warm(tensors)
    assert_as_fresh([laid_out(x.detach(), layout).requires_grad_() for x in tensors])


def test_edited_offsets():
    tensors, packing = leaves(12), aa.Packing.from_lengths([4, 8]).to(DEVICE)
    warm(tensors, packing=packing)
    packing.cu_seqlens[1] = 9
    torch.testing.assert_close(step(tensors, packing=packing), step(tensors, packing=aa.Packing.from_lengths([9, 3])))


def test_each_packing_of_the_queries_has_its_own_work_list():
    tensors, keys = leaves(12), aa.Packing.from_lengths([4, 8])
    warm(tensors, packing=aa.Packing.from_lengths([6, 6]), kv_packing=keys)
    assert_as_fresh(tensors, packing=aa.Packing.from_lengths([11, 1]), kv_packing=keys)


def test_a_new_filter_takes_effect():
    tensors, packing = leaves(12), aa.Packing.from_lengths([4, 8])
    with aa.use_backends("triton"):
        warm(tensors, packing=packing, backend=None)
        with aa.use_backends("sage"), pytest.raises(aa.BackendError):
            step(tensors, packing=packing, backend=None)


def test_modes_that_begin_after_the_plan(made):
    tensors = [x.detach().float().requires_grad_() for x in leaves(1, 9)]
    warm(tensors)
    with torch.no_grad():
        assert not aa.attention(*tensors, backend="triton").requires_grad
    with torch.autocast(DEVICE.type, HALF):
        warm(tensors)
        assert step(tensors)[0].dtype == HALF
    before = len(made)
    torch.use_deterministic_algorithms(True)
    try:
        step(tensors)
    finally:
        torch.use_deterministic_algorithms(False)
    assert len(made) == before + 2


@pytest.mark.parametrize("kind", ["plain", "mask", "bias"])
def test_sdpa_repeats_a_call_with_other_tensors_and_scales(kind, made, monkeypatch):
    monkeypatch.setattr("anyattn.dispatch.sdpa.handoff.find", lambda *given: None)

    def draw():
        tensors = [x.detach().transpose(1, 2).contiguous().requires_grad_() for x in leaves(2, 9, kv_heads=2)]
        scores = torch.randn(2, 1, 1, 9, device=DEVICE, requires_grad=kind == "bias")
        return tensors, {"plain": None, "mask": (scores > 0).expand(2, 2, 9, 9), "bias": scores}[kind]

    def attention(*tensors, backend, **options):
        return aa.sdpa(*tensors, **options)

    def torch_sdpa(*tensors, backend, attn_mask, scale):
        wide = (x.float() for x in tensors)
        return torch.nn.functional.scaled_dot_product_attention(*wide, attn_mask, scale=scale).to(HALF)

    with aa.use_backends("triton"):
        for scale in (0.5, 0.5, 0.5, 0.25):
            tensors, mask = draw()
            expected = step(tensors, torch_sdpa, attn_mask=mask, scale=scale)
            got = step(tensors, attention, attn_mask=mask, scale=scale)
            torch.testing.assert_close(got, expected, atol=2e-2, rtol=2e-2)
    assert len(made) == 4


def test_a_repeated_sdpa_is_as_ordinary_a_tensor_as_the_first(monkeypatch):
    monkeypatch.setattr("anyattn.dispatch.sdpa.handoff.find", lambda *given: None)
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


def test_each_neighborhood_has_its_own_plan(made):
    for window in (3, 3, 3, 2):
        tensors = [x.detach().unflatten(1, (3, 4)).requires_grad_() for x in leaves(1, 12)]
        assert_as_fresh(tensors, attention=aa.neighborhood_attention, window=window)
    assert len(made) == 2 * (2 + 4)  # two windows, and four fresh calls
    with pytest.raises(TypeError, match="must be an integer"):
        step(tensors, aa.neighborhood_attention, window=2.0)


def test_sinks_that_begin_to_need_a_gradient():
    tensors, sinks = [x.detach() for x in leaves(1, 9)], torch.nn.Parameter(torch.randn(2, device=DEVICE), False)
    warm(tensors, sinks=sinks)
    assert len(step(tensors, sinks=sinks.requires_grad_())) == 2


@pytest.fixture
def all_kernels(monkeypatch):
    """All our kernels run, on the CPU too."""
    monkeypatch.setattr(registry.backends()["triton"], "serves", lambda device: True)


@pytest.mark.parametrize("name", ["triton", "reference"])
@pytest.mark.parametrize("layout", ["rows", "pages", "one length"])
def test_decoding_follows_lengths_whose_edits_leave_no_trace(layout, name, made, all_kernels):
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
    assert len(made) == 1 + (name == "triton")


@pytest.mark.parametrize("layout", ["self", "cross", "groups"])
@pytest.mark.parametrize("offsets", ["host", "device"])
def test_a_compiled_call_follows_offsets_whose_edits_leave_no_trace(offsets, layout, made, all_kernels, monkeypatch):
    if offsets == "device":
        monkeypatch.setattr("anyattn.ops.operators.on_host", lambda x: False)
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
    assert offsets == "host" or len(made) <= 2 + 2 * 2  # the compiled call's, and the eager one's before lengths vary


def test_top_blocks_share_a_plan(made, all_kernels):
    for _ in range(3):
        q, k = torch.randint(-2, 3, (2, 1, 32, 2, 8), device=DEVICE).float()
        options = {"block_size": 4, "pinned": torch.rand(8, device=DEVICE) < 0.3}
        expected = aa.topk_block_mask(q.double(), k.double(), **options).grid
        assert torch.equal(aa.topk_block_mask(q.requires_grad_(), k, **options).grid, expected)
    assert len(made) == 1


@pytest.mark.parametrize("inplace", [False, True])
def test_losses_share_their_plans(inplace, made, all_kernels):
    for _ in range(3):
        logits, labels = torch.randn(3, 21, device=DEVICE, requires_grad=True), torch.randint(21, (3,), device=DEVICE)
        losses = (
            cross_entropy_loss(logits * 1, labels, inplace_backward=inplace)[0],
            torch.nn.functional.cross_entropy(logits, labels, reduction="none"),
        )
        torch.testing.assert_close(*[(x, torch.autograd.grad(x.sum(), logits)) for x in losses])
    assert len(made) == 2


@pytest.mark.parametrize("operation", ["rotary", "loss", "merge", "top blocks"])
def test_other_operations_follow_new_lengths_on_few_plans(operation, made, all_kernels):
    def results(x, lse, tokens):
        if operation == "rotary":
            return apply_rotary(x, *torch.linspace(0, 1, 512, device=DEVICE).view(2, 64, 4), seqlen_offsets=tokens)
        if operation == "loss":
            return cross_entropy_loss(x.flatten(0, 2), lse.flatten().abs().long())
        if operation == "merge":
            backend = "triton" if registry.backends()["triton"].serves(DEVICE) else "reference"
            return aa.merge_attention([x, -x], [lse, lse.square()], backend=backend)
        return aa.topk_block_mask(x.round(), x.round(), block_size=1).grid

    batches = [(torch.randn(1, n, 1, 8, device=DEVICE), torch.randn(1, n, 1, device=DEVICE), n) for n in range(9, 14)]
    got = [results(*batch) for batch in batches]
    assert 0 < len(made) <= 3
    registry.backends()["triton"].serves = lambda device: False
    torch.testing.assert_close(got, [results(*batch) for batch in batches], atol=1e-4, rtol=1e-4)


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


needs_stand_in = pytest.mark.skipif(ON_GPU, reason="needs a driver that fails")


@pytest.fixture
def failures(driver, monkeypatch):
    monkeypatch.setattr(routing, "_failures", {})
    return driver.failures


@needs_stand_in
def test_a_kernel_that_ran_out_of_memory_is_loaded_again(failures):
    tensors, failures["forward"] = leaves(1, 9), RuntimeError("CUDA: out of memory")
    with pytest.raises(RuntimeError, match="out of memory"):
        step(tensors)
    failures.clear()
    torch.testing.assert_close(step(tensors), step(tensors, backend="reference"), atol=1e-2, rtol=1e-2)


@needs_stand_in
@pytest.mark.parametrize("kernel", ["_fill_table", "forward", "key_gradients"])
def test_a_kernel_that_does_not_load_is_a_refusal(kernel, failures, driver):
    tensors, failures[kernel] = leaves(12), RuntimeError("PassManager::run failed")
    options = {"packing": aa.Packing.from_lengths([4, 8]), "dropout": 0.2}
    with aa.use_backends("triton,reference"):
        got = step(tensors, backend=None, **options)
        route = aa.explain(*tensors, **options)
    torch.testing.assert_close(got, step(tensors, backend="reference", **options), atol=0, rtol=0)
    assert route.backend == "reference" and "PassManager::run failed" in route.refusals["triton"]
    assert not driver.launched
    with pytest.raises(aa.BackendError, match=f"{kernel} does not compile or load"):
        step(tensors, **options)


@needs_stand_in
def test_a_backward_whose_kernel_does_not_load_goes_to_the_next_backend(failures):
    tensors, grad = leaves(1, 9), torch.randn(1, 9, 2, 16).to(HALF)
    step(tensors, dropout=0.2)
    failures["all_gradients"], results = RuntimeError("no such instruction"), []
    for names in ("triton,reference", "reference"):
        torch.manual_seed(1)
        with aa.use_backends(names), torch.autograd.graph.saved_tensors_hooks(torch.detach, unaligned):
            results.append(torch.autograd.grad(aa.attention(*tensors, dropout=0.2), tensors, grad))
    assert routing._failures
    torch.testing.assert_close(*results, atol=1e-2, rtol=1e-2)


def unaligned(x):
    return laid_out(x, "unaligned")


@needs_stand_in
def test_other_kernels_that_do_not_load_leave_the_work_to_torch(failures, driver, all_kernels):
    x, mask = torch.randn(2, 8, 2, 16), torch.tensor([[1] * 8, [1] * 3 + [0] * 5])
    cos, sin, lse, labels = *torch.rand(2, 16, 8), torch.randn(2, 8, 2), torch.randint(16, (32,))

    def results():
        tokens, indices, *_ = aa.unpad_input(x, mask)
        return (
            aa.pad_input(tokens, indices, 2, 8),
            aa.merge_attention([x, -x], [lse, lse + 1], backend="triton"),
            aa.topk_block_mask(x, x, block_size=2).grid,
            apply_rotary(x, cos, sin),
            cross_entropy_loss(x.view(32, 16), labels),
            flash_attn_with_kvcache(x[:, :1], x, x, cache_seqlens=mask.sum(1)),
        )

    names = "_count", "_gather", "merge_forward", "_block_merits", "_rotate", "_statistics", "_cache_offsets"
    failures.update(dict.fromkeys(names, RuntimeError("invalid device function")))
    got = results()
    assert not driver.launched and {one.name for one in driver.compiled} >= set(names)
    registry.backends()["triton"].serves = lambda device: False
    torch.testing.assert_close(got, results())


@needs_stand_in
@pytest.mark.parametrize("case", ["packed", "groups", "dense", "masked"])
def test_a_training_calls_forward_compiles_its_backward_too(case, driver):
    tokens, options = {
        "packed": ((30,), {"packing": aa.Packing.from_lengths([20, 10]), "causal": True}),
        "groups": ((30,), {"packing": aa.Packing.from_groups([10], [[15, 5]]), "causal": True}),
        "dense": ((2, 30), {"dropout": 0.1, "sinks": torch.ones(2)}),
        "masked": ((2, 30), {"mask": torch.ones(2, 1, 30, 30, dtype=torch.bool)}),
    }[case]
    tensors = leaves(*tokens)
    explained = aa.explain(*tensors, backend="triton", **options).kernels
    assert not driver.compiled
    out = aa.attention(*tensors, backend="triton", **options)
    compiled, count = set(driver.compiled), len(driver.launched)
    out.backward(torch.ones_like(out))
    assert set(driver.compiled) == compiled
    for name, launched in (("forward", driver.launched[:count]), ("backward", driver.launched[count:])):
        assert explained[name] == [kernel.lstrip("_") for kernel in launched if kernel != "_fill_table"] != []


@needs_stand_in
def test_kernels_and_launchers_build_side_by_side_and_leave_nothing_behind(monkeypatch):
    built, both = [], threading.Barrier(2, timeout=30)
    monkeypatch.setattr(triton.runtime.driver, "_active", SimpleNamespace(launcher_cls=lambda *x: built.append(x)))

    def compile_kernel(name):
        warnings.simplefilter("ignore", DeprecationWarning)
        both.wait()
        return SimpleNamespace(src=name, metadata=None)

    def submit(variant):
        triton.runtime._async_compile.active_mode.get().executor.submit(lambda: compile_kernel(variant.name))

    monkeypatch.setattr(launch.Variant, "compile", submit)
    before = list(warnings.filters), threading.active_count()
    kernels = [SimpleNamespace(__name__=name, arg_names=[]) for name in ("forward", "backward")]
    launch.compile_side_by_side([launch.Variant(kernel, DEVICE, [], {}) for kernel in kernels])
    assert sorted(built) == [("backward", None), ("forward", None)]
    assert (warnings.filters, threading.active_count()) == before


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


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(cache, "MOST_ENTRIES", 4)
    for length in range(1, 9):
        aa.attention(*leaves(1, length), backend="triton")
        aa.sdpa(*[torch.zeros(1, 1, length, 8)] * 3)
        assert 0 < len(cache.entries) <= 4


def test_a_reused_packing_of_the_keys_keeps_nothing_of_past_queries():
    tensors, keys = leaves(12), aa.Packing.from_lengths([4, 8])

    def tensors_alive(batches):
        for first in batches:
            step(tensors, packing=aa.Packing.from_lengths([first, 12 - first]), kv_packing=keys)
        gc.collect()
        return sum(type(x) is torch.Tensor for x in gc.get_objects())

    with torch.autograd.set_multithreading_enabled(False):  # a GPU's thread holds the last graph a little longer
        assert tensors_alive(range(2)) == tensors_alive(range(2, 8))


def test_a_tensor_whose_storage_was_freed_reaches_no_kernel():
    tensors = [x.detach().clone() for x in leaves(1, 9)]
    warm(tensors)
    tensors[1].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has no memory"):
        step(tensors)
