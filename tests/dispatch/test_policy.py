"""Who serves a call on each kind of GPU, if every backend there is willing."""

from types import SimpleNamespace

import pytest
import torch

import anyattn as aa
from anyattn.core.describe import describe
from anyattn.core.packing import Snapshot
from anyattn.dispatch import policy, routing

HOPPER, BLACKWELL, OTHER = policy.POLICIES["sm90"], policy.POLICIES["sm100"], policy.OTHER_GPUS
OURS = "hopper", "triton"


def call(tokens, size=128, heads=16, training=True, **options):
    q = torch.empty(*tokens, heads, size, dtype=torch.bfloat16, device="meta", requires_grad=training)
    return describe(q, q, q, **options)


def willing(names):
    serving = {"operations": ["attention"], "by_name_only": lambda _: None, "refusal": lambda _: None}
    return SimpleNamespace(backends=[SimpleNamespace(name=name, **serving) for name in names])


@pytest.fixture
def served_by(monkeypatch):
    def choose(rules, call, lacking=()):
        names = [*OURS[rules is not HOPPER :], "cudnn", "torch_flash", "efficient", "reference"]
        platform = willing(name for name in names if name not in lacking and (name != "cudnn" or call.packing is None))
        monkeypatch.setattr(policy, "policy_for", lambda device: rules)
        return routing.explain(platform, call.traits(), None).backend

    return choose


@pytest.mark.parametrize("rules", [HOPPER, BLACKWELL, OTHER])
@pytest.mark.parametrize("size", [32, 64, 128, 192])
def test_deterministic_packed_routes_do_not_depend_on_lengths(served_by, rules, size):
    batches = [1], [3] * 5000, [60_000, 9]
    calls = [call((sum(n),), size, packing=aa.Packing.from_lengths(n), deterministic=True) for n in batches]
    assert len({served_by(rules, one) for one in calls}) == 1


def test_heads_above_256_stay_on_the_portable_kernels(served_by):
    assert [served_by(HOPPER, call((8, 4000), size)) for size in (256, 264, 512)] == ["hopper", "triton", "triton"]


def test_a_narrow_model_leaves_the_hopper_kernels_only_in_a_small_batch(served_by):
    calls = [call((n,), 32, packing=aa.Packing.from_lengths([n])) for n in (300, 60_000)]
    assert [served_by(HOPPER, one) for one in calls] == ["triton", "hopper"]


@pytest.mark.parametrize("rules", [HOPPER, BLACKWELL, OTHER])
@pytest.mark.parametrize("lacking", [(), OURS])
def test_ragged_batches_never_reach_cudnn(served_by, rules, lacking):
    for length in (1, 64, 197, 704, 3000):
        for size, training in ((64, True), (192, False), (256, False)):
            ragged = call((8, length), size, training=training)
            assert served_by(rules, ragged, lacking) != "cudnn" and not rules.suits_cudnn(ragged.traits())


def test_cudnn_serves_settled_shapes_only_where_torch_trusts_it(served_by):
    wide = call((8, 4096), 192, training=False)
    assert [served_by(rules, wide) for rules in (HOPPER, BLACKWELL, OTHER)] == ["cudnn", "cudnn", "torch_flash"]


def test_on_hopper_wide_float32_heads_train_on_torchs_operator(served_by):
    def float32(size, **options):
        described = call((8, 1000), size, **options)
        return served_by(HOPPER, described._replace(q=described.q.float()), lacking=["hopper", "cudnn", "torch_flash"])

    assert [float32(64), float32(128), float32(128, training=False)] == ["triton", "efficient", "triton"]
    assert float32(128, window=(9, 0)) == "triton"


def test_on_hopper_only_calls_that_fill_its_tiles_take_its_kernels(served_by):
    assert [served_by(HOPPER, call(tokens)) for tokens in ((4, 4096), (4096, 1), (1, 256))] == [*OURS, "triton"]


def test_on_hopper_many_tiny_windows_take_its_kernels_for_a_learned_bias(served_by):
    bias = torch.empty(1, 1, 49, 49, dtype=torch.bfloat16, device="meta", requires_grad=True)
    assert [served_by(HOPPER, call((4096, 49), 32, **options)) for options in ({"bias": bias}, {})] == [*OURS]


@pytest.mark.parametrize("rules", [BLACKWELL, OTHER])
def test_where_ours_were_not_measured_the_vendor_serves_what_it_can(served_by, rules):
    packing, slopes = aa.Packing.from_lengths([700, 300]), torch.empty(16, device="meta")
    assert served_by(rules, call((2, 1000), causal=True)) == "torch_flash"
    assert served_by(rules, call((1000,), packing=packing, window=(9, 0), dropout=0.1)) == "torch_flash"
    assert served_by(rules, call((2, 1000)), lacking=["torch_flash"]) == "efficient"
    assert served_by(rules, call((2, 1000), window=(9, 0)), lacking=["torch_flash"]) == "triton"
    assert served_by(rules, call((2, 1000), alibi_slopes=slopes)) == "triton"
    assert served_by(rules, call((2, 1000)), lacking=["cudnn", "torch_flash", "efficient"]) == "triton"
    assert served_by(rules, call((1000,), packing=Snapshot(packing.cu_seqlens))) == "triton"  # a graph cannot sync


@pytest.mark.parametrize("rules", [BLACKWELL, OTHER])
def test_no_time_measured_on_an_h100_hands_another_gpus_call_to_torch(rules):
    small = call((1, 128), 64)
    assert HOPPER.is_host_bound(small) and not rules.is_host_bound(small) and not rules.cudnn_keeps_up(small)


@pytest.mark.parametrize(
    "tokens, expected", [((8, 4096), OURS), ((32, 100), OURS), ((1, 40), ("triton",)), ((4096, 1), ("triton",))]
)
def test_a_first_training_step_also_prepares_the_backends_of_nearby_sizes(monkeypatch, rehearsals, tokens, expected):
    monkeypatch.setattr(policy, "policy_for", lambda device: HOPPER)
    platform, traits = willing(OURS), call(tokens).traits()
    assert routing.for_other_sizes(platform, traits._replace(training=False), None) == []
    assert tuple(backend.name for backend in routing.for_other_sizes(platform, traits, None)) == expected
    assert routing.for_other_sizes(platform, call((3, 777)).traits(), None) == []
