"""A plan that is fitted to other lengths must do what one made for them does."""

import itertools
import random
from types import SimpleNamespace

import pytest
import torch

import anyattn as aa
from anyattn.backends import registry
from anyattn.core.describe import describe
from anyattn.core.packing import Snapshot
from anyattn.dispatch import cache
from anyattn.dispatch.attention import attend_call
from anyattn.kernels.formulas import Formulas, formula, settled


def arithmetic(a, b):
    if a % 3 == 0:
        return a // 3, max(a, b) * 2
    return (a + b) % 7 + min(a, 20), formula(pow)(b, 2) - (a << 1 | 1) + int(b / 16)


def test_formulas_give_what_the_arithmetic_does_or_do_not_fit():
    rng, fitted = random.Random(0), 0
    for _ in range(50):
        formulas = Formulas((rng.randint(1, 40), 5, rng.randint(1, 40)), {0, 2}, 0)
        results = formulas.getter(arithmetic(*formulas.numbers[::2]))
        assert formulas.evaluate((formulas.numbers[0].example, 6, formulas.numbers[2].example)) is None
        for _ in range(20):
            a, b = rng.randint(1, 40), rng.randint(1, 40)
            if (values := formulas.evaluate((a, 5, b))) is not None:
                assert results(values) == arithmetic(a, b)
                fitted += 1
    assert fitted > 50


@pytest.mark.parametrize("use", [int, float, hash, range, settled, lambda n: [0] * n, lambda n: torch.empty(n)])
def test_a_length_that_leaves_as_a_plain_number_is_settled(use):
    formulas = Formulas((3,), {0}, 0)
    use(formulas.numbers[0] + 1)
    assert formulas.evaluate((3,)) is not None and formulas.evaluate((4,)) is None


@pytest.mark.parametrize("use", [int, lambda n: n + 1])
def test_a_length_cannot_outlive_its_planning(use):
    formulas = Formulas((3,), {0}, 0)
    formulas.is_open = False
    with pytest.raises(RuntimeError, match="after its plan was made"):
        use(formulas.numbers[0])


@pytest.fixture
def recorded(monkeypatch):
    """Nothing runs. It lists each allocation, view and launch, with addresses that count up."""
    pytest.importorskip("triton")
    from anyattn.compat.triton_launcher import Launcher
    from anyattn.kernels import launch, plan
    from anyattn.kernels.common import tiles

    state = SimpleNamespace(events=[], plans=0, addresses={})

    def load(variant):
        def start(*given):
            state.events.append((id(variant), given))

        encoders = itertools.repeat(lambda x: (lambda *given: given, ((*x.shape,), (*x.strides,)), ()))
        variant.launcher, variant.is_loaded = Launcher(start, (), False, encoders), True

    def empty(_, shape, strides, dtype):
        state.events.append((shape, strides, dtype))
        return torch.empty_strided(shape, strides, dtype=dtype)

    def address(x):
        return state.addresses.setdefault(id(x), (len(state.addresses) << 40, x))[0]

    def finish(self, results, load=plan.Plan.load):
        state.plans += 1
        load(self, results)
        self._steps[:] = [(at, address if f is torch.Tensor.data_ptr else f, get) for at, f, get in self._steps]
        return self

    def apply(self, function, *buffers, apply=plan.Plan.apply):
        apply(self, lambda *tensors: state.events.append([(x.shape, x.stride()) for x in tensors]), *buffers)

    def filler(*_):
        def fill(programs, tensors, *numbers):
            state.events.append((programs, numbers))

        fill.aligned = SimpleNamespace(is_loaded=True, load=lambda: None)
        return fill, lambda *given: empty(None, *given)

    def variant(*given, variant=launch.variant):
        found, values = variant(*given)
        load(found)
        return found, values

    monkeypatch.setattr(launch, "_variants", {})
    monkeypatch.setattr(launch, "rehearsed", set())
    monkeypatch.setattr(launch, "variant", variant)
    monkeypatch.setattr(launch, "compile_side_by_side", lambda variants: None)
    monkeypatch.setattr(launch.Variant, "load", load)
    monkeypatch.setattr(tiles, "_filler", filler)
    for name, stand_in in {"load": finish, "apply": apply, "_empty": empty}.items():
        monkeypatch.setattr(plan.Plan, name, stand_in)
    return state


def draw(rng, layout, size, options):
    """What makes one batch's call, of any lengths."""
    most = rng.choice([40, 300, 1500])
    lengths = [rng.randint(1, most) for _ in range(rng.randint(1, 6))]
    others, spare = [rng.randint(1, most) for _ in lengths], rng.choice([0, 0, 3])
    batch, length, total = len(lengths), lengths[0], sum(lengths) + spare
    q_tokens, k_tokens = {
        "dense": ((batch, length), (batch, length)),
        "cross": ((batch, length), (batch, others[0])),
        "packed cross": ((total,), (sum(others),)),
        "cache": ((batch, 1), (batch, max(others))),
        "paged": ((batch, 1), (most, 16)),
    }.get(layout, ((total,), (total,)))

    def call():
        q, k, v = [torch.empty(*x, dtype=torch.half) for x in ((*q_tokens, 4, size), *[(*k_tokens, 2, size)] * 2)]
        packing, table = aa.Packing.from_lengths(lengths), [[0] * (max(others) // 16 + 1)] * batch
        given = {
            "packed": lambda: {"packing": packing},
            "unknown": lambda: {"packing": Snapshot(packing.cu_seqlens)},
            "packed cross": lambda: {"packing": packing, "kv_packing": aa.Packing.from_lengths(others)},
            "tree": lambda: {"packing": aa.Packing.from_tree(lengths, [-1] + [0] * (batch - 1))},
            "cache": lambda: {"kv_packing": aa.Packing.from_cache(others)},
            "paged": lambda: {"kv_packing": aa.Packing.from_cache(others, block_table=table)},
        }.get(layout, dict)()
        given |= {name: x(batch, length, k_tokens[-1]) if callable(x) else x for name, x in options.items()}
        return describe(q.requires_grad_(layout not in ("cache", "paged")), k, v, **given)

    return call


CAUSAL, SINKS = {"causal": True}, {"sinks": torch.zeros(4), "window": (100, 0)}
PACKED = [
    ("packed", 64, {}),
    ("packed", 64, {"dropout": 0.1}),
    ("packed", 64, SINKS),
    ("packed", 128, CAUSAL),
    ("packed", 256, CAUSAL),
    ("unknown", 128, CAUSAL),
    ("packed cross", 64, {}),
    ("tree", 128, CAUSAL),
]
DENSE = [
    ("dense", 64, {"mask": lambda batch, rows, keys: torch.empty(batch, 1, 1, keys, dtype=torch.bool)}),
    ("dense", 128, {"mask": lambda batch, rows, keys: torch.empty(batch, 1, rows, keys, dtype=torch.bool)}),
    ("dense", 64, {"bias": lambda batch, rows, keys: torch.empty(1, 4, rows, keys).half().requires_grad_()}),
    ("dense", 256, {"mask": lambda batch, rows, keys: torch.empty(batch, 1, rows, keys, dtype=torch.bool)}),
    ("dense", 128, {"bias": lambda batch, rows, keys: torch.empty(batch, 1, rows, keys).half(), "dropout": 0.1}),
    ("dense", 128, CAUSAL),
    ("dense", 256, CAUSAL),
    ("cross", 64, {"alibi_slopes": torch.ones(4)}),
]
CACHED = [("cache", 64, {}), ("paged", 64, {})]


@pytest.mark.parametrize(
    "name, case", [*itertools.product(["triton", "hopper"], PACKED + DENSE), *itertools.product(["triton"], CACHED)]
)
def test_a_fitted_plan_does_what_a_new_one_does(name, case, recorded, monkeypatch):
    pytest.importorskip("triton", "3.6" if name == "hopper" else None)
    monkeypatch.setattr(backend := registry.backends()[name], "refusal", lambda traits: None)

    def events(call):
        recorded.events, recorded.addresses = [], {}
        out, _ = attend_call(SimpleNamespace(backends=[backend]), call, name)
        if out.requires_grad:
            out.backward(torch.empty_like(out))
        return recorded.events

    rng, fitted = random.Random(0), 0
    for _ in range(60):
        call, before = draw(rng, *case), recorded.plans
        got = events(call())
        fitted += recorded.plans == before
        with monkeypatch.context() as patch:
            patch.setattr(cache, "epoch", object())
            assert got == events(call())
    assert fitted >= (20 if case[0] in ("dense", "cross") else 40)  # or some launcher settles a length
