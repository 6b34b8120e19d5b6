"""Whatever intercepts, wraps or keeps torch's function works under `patch_sdpa` as it does without."""

import copy
import functools
import operator
import pickle
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import anyattn as aa
from anyattn.backends import registry

TORCH = F.scaled_dot_product_attention


@pytest.fixture
def x():
    return torch.randn(2, 2, 6, 8)


def stored(function):
    return lambda func: func is function


def in_a_table(function):
    tables = {"attention": {function: None}}
    return lambda func: func in tables["attention"]


def in_an_attribute(function):
    holder = SimpleNamespace(settings=SimpleNamespace(kept=function))
    return lambda func: func is holder.settings.kept


def in_a_registry(function):
    class Registry:
        handlers = {function: None}  # noqa: RUF012

        @classmethod
        def handles(cls, func):
            return func in cls.handlers

    return lambda func: Registry.handles(func)


# Each gives a test of the function that a handler is handed. It is called while the patch is in force.
RECOGNISERS = {
    "looked up": lambda: lambda func: func is F.scaled_dot_product_attention,
    "looked up, holding torch's": lambda: lambda func: TORCH and func is F.scaled_dot_product_attention,
    "by name": lambda: lambda func: getattr(func, "__name__", "") == "scaled_dot_product_attention",
    "private name": lambda: lambda func: func is torch._C._nn.scaled_dot_product_attention,
    "a global from before": lambda: lambda func: func is TORCH,
    "stored before": lambda: stored(TORCH),
    "stored after": lambda: stored(F.scaled_dot_product_attention),
    "in a table before": lambda: in_a_table(TORCH),
    "in a table after": lambda: in_a_table(F.scaled_dot_product_attention),
    "in an attribute before": lambda: in_an_attribute(TORCH),
    "in an attribute after": lambda: in_an_attribute(F.scaled_dot_product_attention),
    "in a registry before": lambda: in_a_registry(TORCH),
    "in a registry after": lambda: in_a_registry(F.scaled_dot_product_attention),
    "in a partial": lambda: functools.partial(operator.is_, TORCH),
    "by module": lambda: lambda func: getattr(func, "__name__", "")[:6] == "scaled" and "torch." in func.__module__,
    "by torch's table": lambda: lambda func: "scaled_dot" in (torch.overrides.resolve_name(func) or ""),
    "in a tuple, holding torch's": lambda: lambda func: TORCH and func in (F.scaled_dot_product_attention, F.bilinear),
    "by text": lambda: lambda func: "scaled_dot_product_attention" in str(func),
}


class Doubling(TorchFunctionMode):
    def __init__(self, recognises):
        self.recognises = recognises

    def __torch_function__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        return 2 * out if self.recognises(func) else out


@pytest.mark.parametrize("recogniser", RECOGNISERS)
@pytest.mark.parametrize("backends", [None, "reference"])
def test_a_mode_sees_the_call_once(x, recogniser, backends):
    with aa.patch_sdpa(backends) as router, Doubling(RECOGNISERS[recogniser]()):
        outs = [F.scaled_dot_product_attention(x, x, value=x, is_causal=True) for _ in range(3)]
    torch.testing.assert_close(outs, [2 * TORCH(x, x, x, is_causal=True)] * 3)
    assert router.routes.total() == 3


@pytest.mark.parametrize("recogniser", RECOGNISERS)
@pytest.mark.parametrize("place", ["query", "value", "attn_mask"])
def test_a_subclass_sees_the_call_once(x, recogniser, place):
    class Doubled(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            out = super().__torch_function__(func, types, args, kwargs)
            return 2 * out if recognises(func) else out

    given = {"query": x, "key": x, "value": x, "attn_mask": torch.randn(6, 6)}
    with aa.patch_sdpa():
        recognises = RECOGNISERS[recogniser]()
        out = F.scaled_dot_product_attention(**given | {place: given[place].as_subclass(Doubled)})
    torch.testing.assert_close(out.as_subclass(torch.Tensor), 2 * TORCH(**given))


def test_what_a_mode_passes_on_is_still_served(x):
    bias = causal_lower_right(6, 6)
    with aa.patch_sdpa("reference") as router, torch.device("cpu"), Doubling(RECOGNISERS["looked up"]()):
        outs = F.scaled_dot_product_attention(x, x, x, is_causal=True), F.scaled_dot_product_attention(x, x, x, bias)
    torch.testing.assert_close(outs, (2 * TORCH(x, x, x, is_causal=True),) * 2)
    assert router.routes == {"reference": 2}


@pytest.mark.parametrize("outer, inner", [("looked up", "stored before"), ("stored before", "looked up")])
def test_modes_that_expect_different_functions_both_see_the_call(x, outer, inner):
    with aa.patch_sdpa("reference") as router, Doubling(RECOGNISERS[outer]()), Doubling(RECOGNISERS[inner]()):
        out = F.scaled_dot_product_attention(x, x, x)
    torch.testing.assert_close(out, 4 * TORCH(x, x, x))
    assert router.routes == {"reference": 1}


class CallsTheCurrentOne(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is TORCH:
            return 2 * F.scaled_dot_product_attention(*args, **kwargs or {})
        return func(*args, **kwargs or {})


def test_a_mode_that_compares_with_one_function_and_calls_the_other(x):
    with aa.patch_sdpa("reference") as router, CallsTheCurrentOne():
        out = F.scaled_dot_product_attention(x, x, x)
    torch.testing.assert_close(out, 2 * TORCH(x, x, x))
    assert router.routes == {"reference": 1}


class Ulysses(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        return 2 * out if func is F.scaled_dot_product_attention else out


@pytest.mark.parametrize("mode", [Ulysses, functools.partial(torch.device, "cpu")], ids=["intercepting", "device"])
def test_a_mode_around_a_compiled_function(x, mode):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)

    with mode():
        expected = attend(x)
    torch._dynamo.reset()
    with aa.patch_sdpa(), mode():
        out = torch.compile(attend, backend="eager", fullgraph=True)(x)
    torch.testing.assert_close(out, expected)


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_wrapper_runs_and_its_call_is_served(x, when, monkeypatch):
    def wrap():
        inner = F.scaled_dot_product_attention

        @functools.wraps(inner)
        def wrapper(*arguments, factor=1, **options):
            return factor * inner(*arguments, **options)

        monkeypatch.setattr(F, wrapper.__name__, wrapper)
        return wrapper

    monkeypatch.setattr(F, "scaled_dot_product_attention", TORCH)
    wrapper = when == "before" and wrap()
    with aa.patch_sdpa("reference") as router:
        wrapper = wrapper or wrap()
        outs = [F.scaled_dot_product_attention(x, x, x, factor=3) for _ in range(2)]
    assert F.scaled_dot_product_attention is wrapper and router.routes == {"reference": 2}
    torch.testing.assert_close([*outs, wrapper(x, x, x, factor=3)], [3 * TORCH(x, x, x)] * 3)


def test_a_holder_pickles_and_copies_during_the_patch_and_after(x):
    with aa.patch_sdpa():
        holder = SimpleNamespace(attend=F.scaled_dot_product_attention)
        saved = pickle.dumps(holder)
        assert pickle.loads(saved).attend is copy.deepcopy(holder).attend is holder.attend
    assert b"anyattn" not in saved and pickle.dumps(holder) == saved and pickle.loads(saved).attend is TORCH


def test_a_class_attribute_is_not_bound(x):
    with aa.patch_sdpa():

        class Layer:
            attend = F.scaled_dot_product_attention

        torch.testing.assert_close(Layer().attend(x, x, x), TORCH(x, x, x))


@pytest.mark.parametrize("strict", [False, True])
def test_fx_and_export_record_torchs_own_function(x, strict):
    class Model(torch.nn.Module):
        def forward(self, x):
            return F.scaled_dot_product_attention(x, x, x)

    with aa.patch_sdpa():
        traced, exported = torch.fx.symbolic_trace(Model()), torch.export.export(Model(), (x,), strict=strict)
    assert TORCH in [node.target for node in traced.graph.nodes]
    assert torch.ops.aten.scaled_dot_product_attention.default in [node.target for node in exported.graph.nodes]


FLASH = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
POLICIES = {
    "list": ([FLASH], 1),
    "function": (lambda context, op, *args, **kwargs: CheckpointPolicy(0 if op == FLASH else 3), 1),
    "ours": ([torch.ops.anyattn.attention.default], 1),
    "others": ([torch.ops.aten.mm.default], 2),
}


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("compiled", [False, True])
def test_selective_checkpointing_saves_ours_where_it_would_save_torchs(x, policy, compiled, monkeypatch):
    (policy, expected), reference, runs = POLICIES[policy], registry.backends()["reference"], []
    monkeypatch.setattr(reference, "forward", lambda call, real=reference.forward: runs.append(1) or real(call))
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)

    def layer(x):
        return F.scaled_dot_product_attention(x.sin(), x, x).square()

    def model(x):
        return checkpoint(layer, x, use_reentrant=False, context_fn=contexts).sum()

    torch._dynamo.reset()
    x.requires_grad_()
    with aa.patch_sdpa("reference"):
        loss = (torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model)(x)
        gradient = torch.autograd.grad(loss, x)
    torch.testing.assert_close(gradient, torch.autograd.grad(layer(x).sum(), x))
    assert len(runs) == expected
