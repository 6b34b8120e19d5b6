"""Context parallelism on real gloo processes, against the one-process result and its gradients.

Each world is started once, and every test sends it a function of this module to run on all ranks.
"""

import copy
import functools
import math
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn

import anyattn as aa
from anyattn import distributed as cp
from anyattn.distributed.layout import Layout
from anyattn.distributed.pieces import Problem, schedule
from tests import harness
from tests.ranks import World

STRATEGIES = ("ring", "ulysses")
LAYOUTS = ("contiguous", "zigzag")


@pytest.fixture(scope="module", params=[2, 4], ids=["2 ranks", "4 ranks"])
def world(request, tmp_path_factory):
    with World(request.param, tmp_path_factory) as world:
        yield world


def compare(
    strategy,
    layout,
    q_shape,
    k_shape=None,
    *,
    group=None,
    sizes=(),
    dtype=torch.float64,
    check=True,
    device="cpu",
    **options,
):
    """Every rank makes the same whole call in float64, and checks its own part of the results and gradients."""
    dim, where = len(q_shape) - 1, {"group": group, "layout": layout}
    wholes = harness.inputs(device, q_shape, k_shape, **{"size": 8, "dtype": dtype, **dict(sizes)})
    if (packing := options.get("packing")) is not None:
        for x, owner in zip(wholes, [packing, *[options.get("kv_packing", packing)] * 2]):
            x[owner.total :] = math.nan
    shards = [cp.shard(x, dim, **where).requires_grad_() for x in wholes]
    wholes = [x.double().requires_grad_() for x in wholes]
    learned = [x for x in options.values() if isinstance(x, torch.Tensor) and x.requires_grad]
    with torch.random.fork_rng([]):
        results = cp.attention(*shards, strategy=strategy, check=check, **where, **options)
    expected = aa.attention(*wholes, **{**options, "backend": "reference"})
    results, expected = (x if options.get("return_lse") else (x,) for x in (results, expected))
    assert results[0].dtype == dtype
    incoming = [torch.randn(x.shape, dtype=torch.float64).to(device) for x in expected]
    own_incoming = [cp.shard(grad, dim, **where).to(x.dtype) for grad, x in zip(incoming, results)]
    ours = [*results, *torch.autograd.grad(results, shards + learned, own_incoming)]
    exact = [*expected, *torch.autograd.grad(expected, wholes + learned, incoming)]
    tolerance = 10 * harness.SLACK[dtype]
    for index, (got, wanted) in enumerate(zip(ours, exact)):
        if index < len(results) + 3:
            wanted = cp.shard(wanted, dim, **where)
        else:
            dist.all_reduce(got := got.contiguous(), group=group)
        context = f"{strategy}, {layout}, {options}: result {index}\n"
        torch.testing.assert_close(got.double(), wanted, atol=tolerance, rtol=tolerance, msg=context.__add__)


def lengths(*values):
    return aa.Packing.from_lengths(values)


def learned(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


CASES = {
    "plain": lambda: {},
    "causal": lambda: {"causal": True, "scale": 0.7},
    "one key head": lambda: {"causal": True, "sizes": {"kv_heads": 1, "value_size": 5}},
    "three key heads": lambda: {"sizes": {"heads": 12, "kv_heads": 3}},
    "half": lambda: {"causal": True, "dtype": torch.float16},
    "more keys": lambda: {"k_shape": (2, 40), "causal": True, "return_lse": True},
    "fewer keys": lambda: {"k_shape": (2, 8), "causal": True, "return_lse": True},
    "no keys": lambda: {"k_shape": (2, 0), "return_lse": True},
    "no queries": lambda: {"q_shape": (2, 0), "k_shape": (2, 8)},
    "window and cap": lambda: {"window": (7, 2), "softcap": 1.5},
    "sinks": lambda: {"causal": True, "sinks": learned(4), "return_lse": True},
    "alibi": lambda: {"alibi_slopes": torch.rand(2, 4), "return_lse": True},
    "dropout": lambda: {"causal": True, "dropout": 0.3},
    "mask": lambda: {"mask": torch.rand(2, 4, 24, 24) < 0.2, "window": (9, 9)},
    "key padding": lambda: {"mask": torch.rand(2, 1, 1, 24) < 0.5},
    "packed": lambda: {"q_shape": (48,), "packing": lengths(2, 0, 1, 2, 30, 3, 4), "causal": True},
    "alibi on equal packings": lambda: {
        "q_shape": (48,),
        "packing": lengths(3, 20, 25),
        "kv_packing": lengths(3, 20, 25),
        "alibi_slopes": torch.rand(4),
    },
    "packed dropout": lambda: {"q_shape": (48,), "packing": lengths(3, 20, 25), "dropout": 0.5},
}


def run_case(name, strategy):
    for layout in LAYOUTS:
        compare(strategy, layout, **{"q_shape": (2, 24), **CASES[name]()})


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("name", CASES)
def test_equals_one_process(world, name, strategy):
    world.run(run_case, name, strategy)


def run_on_pending_collectives(strategy):
    from torch.distributed._functional_collectives import all_reduce

    *given, grad = torch.randn(4, 2, 4, 4, 8)
    results = []
    for wrap in (torch.clone, lambda x: all_reduce(x, "max", dist.group.WORLD)):
        leaves = [wrap(x).requires_grad_() for x in given]
        out = cp.attention(*leaves, group=None, strategy=strategy, causal=True)
        results.append([out, *torch.autograd.grad(out, leaves, wrap(grad))])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_results_of_functional_collectives_are_waited_for(world, strategy):
    world.run(run_on_pending_collectives, strategy)


def run_random_packings():
    rng = random.Random(0)

    def packing(count, total):
        return aa.Packing.from_cu_seqlens([0, *sorted(rng.randint(0, total) for _ in range(count))])

    for _ in range(60):
        count, totals = rng.randint(1, 9), [8 * rng.randint(1, 6)] * 2
        options = {"packing": packing(count, totals[0]), "causal": rng.choice([False, True, "top_left"])}
        options["window"] = tuple(rng.choice([None, rng.randint(0, 12)]) for _ in range(2))
        if rng.random() < 0.5:
            totals[1] = 8 * rng.randint(1, 6)
            options["kv_packing"] = packing(count, totals[1])
        elif rng.random() < 0.7:
            options["alibi_slopes"] = torch.rand(rng.choice([1, count]), 4)
        options |= {"sinks": rng.choice([None, learned(4)]), "dropout": rng.choice([0, 0, 0.2])}
        strategy, return_lse = rng.choice(["ring", "ring", "ring", "ulysses"]), rng.random() < 0.5
        compare(strategy, rng.choice(LAYOUTS), totals[:1], totals[1:], return_lse=return_lse, **options)


def test_random_packings_and_options(world):
    world.run(run_random_packings)


def run_ulysses_only():
    blocks = aa.BlockMask(torch.rand(1, 4, 3, 5) < 0.6, (8, 5))
    groups = {"packing": aa.Packing.from_groups([4, 2], [[3, 5], [10]]), "causal": True}
    alibi = {"alibi_slopes": learned(4)}
    for options in ({"bias": learned(4, 24, 24)}, {"bias": learned(24)}, {"block_mask": blocks}, groups, alibi):
        shape = (24,) if "packing" in options else (2, 24)
        compare("ulysses", "zigzag", shape, **options)
        with pytest.raises(ValueError, match=r"'ring' does not take .*; 'ulysses' does"):
            compare("ring", "zigzag", shape, **options)


def test_what_only_ulysses_takes(world):
    world.run(run_ulysses_only)


def run_second_derivatives():
    def second(attend, q, k, v):
        (first,) = torch.autograd.grad(attend(q, k.requires_grad_(), v).square().sum(), k, create_graph=True)
        return torch.autograd.grad(first.square().sum(), k)[0]

    wholes = harness.inputs("cpu", (1, 8), size=4, dtype=torch.float64)
    shards = [cp.shard(x, 1, group=None) for x in wholes]
    ours = second(functools.partial(cp.attention, group=None, strategy="ulysses"), *shards)
    torch.testing.assert_close(ours, cp.shard(second(aa.attention, *wholes), 1, group=None))
    with pytest.raises(RuntimeError, match="'ring' has no second derivatives"):
        second(functools.partial(cp.attention, group=None, strategy="ring"), *shards)


def test_second_derivatives(world):
    world.run(run_second_derivatives)


def run_edits(strategy):
    x = torch.randn(1, 6, 4, 8, requires_grad=True)
    for name, given in {"mask": torch.rand(6 * dist.get_world_size()) < 0.5, "alibi_slopes": torch.rand(4)}.items():
        out = cp.attention(x, x, x, group=None, strategy=strategy, **{name: given})
        given.fill_(1)
        with pytest.raises(RuntimeError, match=r"edited before its backward|modified by an inplace"):
            out.sum().backward()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_an_option_that_is_edited_before_the_backward_is_an_error(world, strategy):
    world.run(run_edits, strategy)


def run_on_backend(backend):
    options = {"sizes": {"size": 16, "heads": 2, "kv_heads": 1}, "dtype": torch.float32, "backend": backend}
    compare("ring", "zigzag", (1, 24), window=(9, 0), **options)
    compare("ring", "contiguous", (24,), packing=lengths(3, 12, 4), causal=True, **options)


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_the_ring_composes_a_backend(world, backend):
    if backend == "triton" and (harness.device_for(backend).type != "cpu" or world.size > 2):
        pytest.skip("Triton's interpreter runs on two ranks of a machine with no GPU")
    world.run(run_on_backend, backend)


def run_on_one_gpu():
    batch = dist.batch_isend_irecv

    def through_the_host(transfers):
        """Gloo sends no device memory."""
        staged = [dist.P2POp(one.op, one.tensor.cpu(), one.peer, one.group) for one in transfers]
        for request in batch(staged):
            request.wait()
        for one, copied in zip(transfers, staged):
            if one.op is dist.irecv:
                one.tensor.copy_(copied.tensor)
        return []

    options = {"device": "cuda", "dtype": torch.bfloat16, "sizes": {"size": 64}, "causal": True}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "batch_isend_irecv", through_the_host)
        for strategy in STRATEGIES:
            compare(strategy, "zigzag", (2, 1200), **options)
            compare(strategy, "contiguous", (1200,), packing=lengths(70, 130, 700, 90, 200), **options)


@pytest.mark.gpu
def test_two_ranks_share_a_gpu(tmp_path_factory):
    with World(2, tmp_path_factory) as world:
        world.run(run_on_one_gpu)


def run_meshes():
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("a", "b"))
    for strategy in STRATEGIES:
        for name in ("a", "b"):  # on two ranks "a" has one; on four its ranks are not neighbours
            compare(strategy, "zigzag", (2, 24), group=mesh[name], causal=True, dropout=0.2)
    compare(" Ring", "ZigZag ", (2, 24), group=mesh.get_group("b"), causal=True, check=False)
    with pytest.raises(ValueError, match="one dimension of a mesh"):
        compare("ring", "zigzag", (2, 24), group=mesh)


def test_meshes_and_subgroups(world):
    world.run(run_meshes)


def run_shard_and_gather():
    rank, size = dist.get_rank(), dist.get_world_size()
    tokens = torch.arange(2 * size)
    assert cp.shard(tokens, 0, group=None).tolist() == [2 * rank, 2 * rank + 1]
    assert cp.shard(tokens, 0, group=None, layout="zigzag").tolist() == [rank, 2 * size - 1 - rank]
    for layout in LAYOUTS:
        where, whole = {"group": None, "layout": layout}, torch.randn(3, 15, 2)
        with pytest.raises(ValueError, match="15 tokens on axis 1 must divide"):
            cp.shard(whole, 1, **where)
        own = cp.shard(whole, -2, fill=-100, **where).requires_grad_()
        gathered = cp.gather(own, 1, **where)
        assert torch.equal(gathered[:, :15], whole) and (gathered[:, 15] == -100).all()
        gathered.backward(gathered.detach() * (rank + 1))
        torch.testing.assert_close(own.grad, own.detach() * sum(range(size + 1)))


def test_shard_and_gather(world):
    world.run(run_shard_and_gather)


def run_disagreements(strategy):
    odd_one = dist.get_rank() == 1
    x, packed = torch.randn(2, 6, 4, 8), {name: torch.randn(6, 4, 8) for name in "qkv"}
    usual = {"q": x, "k": x, "v": x, "group": None, "strategy": strategy}
    for others, odd, message in [
        ({}, {"q": x[:, :4]}, r"q's shape: \(2, 6, 4, 8\) on ranks \[0.*\], \(2, 4, 4, 8\) on ranks \[1\]"),
        ({}, dict.fromkeys("qkv", x.double()), "dtype: torch.float32 on ranks"),
        ({}, {"causal": True}, "causal and window"),
        ({}, {"layout": "zigzag"}, "layout: contiguous"),
        ({}, {"strategy": "ulysses" if strategy == "ring" else "ring"}, "strategy: "),
        ({}, {"k": x.clone().requires_grad_()}, r"requires_grad: \[\] on ranks"),
        ({**packed, "packing": lengths(5, 7)}, {"packing": lengths(7, 5)}, "packing: 2 sequences of 12 tokens"),
        ({}, {"q": None}, "q must be a tensor"),
        ({}, {"softcap": -1}, "softcap must be positive"),
        ({}, {"casual": True}, "unexpected keyword argument 'casual'"),
        ({}, {"strategy": "rung"}, "strategy must be 'ring' or 'ulysses', got 'rung'"),
        ({}, {"backend": "cudnn"}, "no backend serves"),
        ({"layout": "zigzag"}, {"q": x[:, :5]}, "two equal chunks, but q has 5 tokens"),
        ({**packed, "packing": lengths(99)}, {}, "the packing has 99 tokens"),
        ({"kv_packing": aa.Packing.from_cache([3, 4])}, {}, "from_cache cannot be split"),
    ]:
        with pytest.raises((ValueError, TypeError, aa.BackendError), match=message):
            cp.attention(**{**usual, **others, **(odd if odd_one else {})})
    with pytest.raises(ValueError, match=r"shape: \(2, 6, 4, 8\) on ranks"):
        cp.gather(x[:, :4] if odd_one else x, 1, group=None)
    with pytest.raises(ValueError, match="divide q's 3 heads"):
        cp.attention(*[x[:, :, :3]] * 3, group=None, strategy="ulysses")
    compare(strategy, "zigzag", (2, 24), causal=True)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_disagreement_is_an_error_on_every_rank_and_the_group_lives_on(world, strategy):
    world.run(run_disagreements, strategy)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out, self.sinks = nn.Linear(16, 32), nn.Linear(16, 16), nn.Parameter(torch.randn(4))

    def forward(self, x, attend):
        q, k, v = self.qkv(x).unflatten(-1, (8, 4)).split([4, 2, 2], -2)
        return x + self.out(attend(q, k, v, causal=True, sinks=self.sinks).flatten(-2))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Layer(), Layer()])

    def forward(self, x, attend):
        x = self.layers[0](x, attend)
        return torch.utils.checkpoint.checkpoint(self.layers[1], x, attend, use_reentrant=False).square().mean()


def run_training(wrapper):
    """Data parallel over one axis of a mesh, and context parallel over the other."""
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "cp"))
    for strategy in (*STRATEGIES, None):
        alone = Model().double()
        model = copy.deepcopy(alone)
        if wrapper == "ddp":
            model = nn.parallel.DistributedDataParallel(model)
        else:
            for module in (*model.layers, model):
                fully_shard(module, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))

        def attend(*tensors, strategy=strategy, **options):
            return cp.attention(*tensors, group=mesh["cp"], strategy=strategy, layout="zigzag", **options)

        optimizers = [torch.optim.SGD(one.parameters(), lr=0.1) for one in (alone, model)]
        for batch in torch.randn(2, 4, 12, 16, dtype=torch.float64):
            alone(batch, aa.attention).backward()
            if strategy is None:
                model(cp.shard(batch, 0, group=None), aa.attention).backward()
            else:
                model(
                    cp.shard(cp.shard(batch, 0, group=mesh["dp"]), 1, group=mesh["cp"], layout="zigzag"), attend
                ).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        for ours, expected in zip(model.parameters(), alone.parameters(), strict=True):
            torch.testing.assert_close(ours if wrapper == "ddp" else ours.full_tensor(), expected)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_a_model_trains_as_in_one_process(world, wrapper):
    world.run(run_training, wrapper)


def run_modes(strategy):
    q, k, v = (cp.shard(x, 1, group=None) for x in harness.inputs("cpu", (2, 24), size=8, dtype=torch.float32))

    def attend(q, k, v, **options):
        return cp.attention(q * 2, k, v, group=None, strategy=strategy, causal=True, **options).sin()

    torch.testing.assert_close(torch.compile(attend, backend="aot_eager")(q, k, v), attend(q, k, v))
    with torch.autocast("cpu", torch.bfloat16):
        cast = attend(q, k, v)
    assert torch.equal(cast, attend(q.bfloat16(), k.bfloat16(), v.bfloat16()))
    dropped = []
    for seed in (0, dist.get_rank()):
        torch.manual_seed(seed)
        dropped.append(attend(q, k, v, dropout=0.5))
    assert torch.equal(*dropped)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_compilation_autocast_and_ranks_seeded_apart(world, strategy):
    world.run(run_modes, strategy)


def run_dtensors(dropout):
    from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh

    size, whole, heads = dist.get_world_size(), Replicate(), Shard(2)
    line, square = init_device_mesh("cpu", (size,)), init_device_mesh("cpu", (size // 2, 2))

    def check(mesh, placements, kv_heads=4, tokens=(5, 6), attention=aa.attention, **options):
        given = dict(zip("qkv", harness.inputs("cpu", tokens, heads=8, kv_heads=kv_heads, size=8, dtype=torch.float64)))
        given["sinks"] = torch.randn(8, dtype=torch.float64)
        if len(tokens) == 2:
            given["bias"], options["mask"] = torch.randn(8, 6, 6, dtype=torch.float64), torch.rand(5, 1, 1, 6) < 0.8
        results = []
        for sharded in (False, True):
            leaves = {
                name: (distribute_tensor(x, mesh, placements[name]) if sharded and name in placements else x)
                .detach()
                .requires_grad_()
                for name, x in given.items()
            }
            torch.manual_seed(1)
            out, lse = attention(**leaves, **options, causal=True, dropout=dropout, return_lse=True)
            assert not sharded or list(out.placements) == placements["q"]
            out, lse = (x.full_tensor() if sharded else x for x in (out, lse))
            grads = torch.autograd.grad(out.sin().sum() + lse.sum(), list(leaves.values()))
            results.append([x.full_tensor() if isinstance(x, DTensor) else x for x in (out, lse, *grads)])
        torch.testing.assert_close(*results)

    check(line, {name: [heads] for name in "qkv"} | {"sinks": [Shard(0)], "bias": [whole]})
    check(line, {name: [Shard(0)] for name in "qkv"})
    check(line, {"q": [heads], "k": [whole], "v": [whole]}, kv_heads=1)
    check(square, {name: [Shard(0), heads] for name in "qkv"} | {"sinks": [whole, Shard(0)]})
    check(line, {name: [Shard(1)] for name in "qkv"}, tokens=(9,), packing=aa.Packing.from_lengths([4, 5]))
    compiled = torch.compile(aa.attention, backend="aot_eager", dynamic=False)
    check(line, {name: [heads] for name in "qkv"}, attention=compiled)

    x, sinks = torch.randn(2, 8, 8, 8), torch.randn(8)
    own = x.chunk(size, 2)[dist.get_rank()]
    got = aa.attention(own, own, own, sinks=distribute_tensor(sinks, line, [Shard(0)]))
    torch.testing.assert_close(got, aa.attention(x, x, x, sinks=sinks).chunk(size, 2)[dist.get_rank()])
    with pytest.raises(ValueError, match="DTensor with placements"):
        aa.attention(*[distribute_tensor(x, line, [Shard(1)])] * 3)
    with pytest.raises(TypeError, match="DTensor"):
        aa.attention(x, distribute_tensor(x, line, [heads]), x)


@pytest.mark.parametrize("dropout", [0, 0.4])
def test_dtensors_sharded_on_batch_or_heads(world, dropout):
    world.run(run_dtensors, dropout)


def run_traffic():
    size, events = dist.get_world_size(), []
    q, k, v = (x.requires_grad_() for x in harness.inputs("cpu", (1, 6), size=8, dtype=torch.float16))
    batch, trade, compute = dist.batch_isend_irecv, dist.all_to_all_single, aa.dispatch.attention.forward

    class Request:
        def __init__(self, request):
            self.wait = lambda: events.append("wait") or request.wait()

    def sends(transfers):
        events.append(sum(one.tensor.nbytes for one in transfers if one.op is dist.isend))
        return [Request(request) for request in batch(transfers)]

    def sent():
        return sum(event for event in events if isinstance(event, int))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "batch_isend_irecv", sends)
        patch.setattr(dist, "all_to_all_single", lambda out, x, **kw: events.append(x.nbytes) or trade(out, x, **kw))
        patch.setattr(aa.dispatch.attention, "forward", lambda *x: events.append("compute") or compute(*x))
        out, pair = cp.attention(q, k, v, group=None, strategy="ring"), k.nbytes + v.nbytes
        assert events[:3] == [pair, "compute", "wait"] and sent() == (size - 1) * pair
        events.clear()
        out.sum().backward()
        assert sent() == (size - 1) * pair + size * 2 * pair
        events.clear()
        cp.attention(q, k, v, group=None, strategy="ulysses").sum().backward()
        assert sent() == 2 * (2 * q.nbytes + pair * math.lcm(2, size) // 2)


def test_transfers_overlap_compute_and_have_the_documented_volume(world):
    world.run(run_traffic)


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_a_zigzag_gives_every_rank_the_same_causal_work_at_every_step(ranks):
    def work(name, rank):
        problem = Problem(Layout.named(name, ranks), 16, 16, (0, 16 * ranks), (0, 16 * ranks), None, 0, False, False)
        steps = schedule(problem, rank)
        return [sum((x.rows.stop - x.rows.start) * (x.keys.stop - x.keys.start) for x in step) for step in steps]

    assert all(work("zigzag", rank) == [3 * 64] + [2 * 64] * (ranks - 1) for rank in range(ranks))
    assert work("contiguous", 0) == [256] + [0] * (ranks - 1)


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        cp.shard(torch.zeros(4), 0, group=None)
