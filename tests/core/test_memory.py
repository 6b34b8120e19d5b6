"""No kernel is given the address of a tensor that does not hold its values."""

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.testing._internal.two_tensor import TwoTensor

import anyattn as aa
from anyattn.shims.flash_attn import flash_attn_varlen_func
from anyattn.shims.flash_attn.ops.triton.cross_entropy import cross_entropy_loss
from anyattn.shims.flash_attn.ops.triton.rotary import apply_rotary
from tests.harness import DEVICE, device_for, inputs
from tests.paths import both_paths  # noqa: F401


class Pending(torch.autograd.Function):
    """As a functional collective leaves its result, and its gradient."""

    @staticmethod
    def forward(ctx, x):
        return AsyncCollectiveTensor(x.clone())

    @staticmethod
    def backward(ctx, grad):
        return grad


class Tagged(torch.Tensor):
    pass


def negated_twice(x):
    return torch._neg_view(-x)


WRAPPERS = {"collective": Pending.apply, "subclass": lambda x: x.as_subclass(Tagged), "negative": negated_twice}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("name", ["q", "v", "bias", "sinks", "grad"])
def test_attention_reads_the_values(wrapper, name):
    device_for("triton")
    given = dict(zip("qkv", inputs(DEVICE, (1, 9), heads=2, size=16)))
    given |= {"bias": torch.randn(9, 9, device=DEVICE), "sinks": torch.randn(2, device=DEVICE)}
    leaves, grad, results = [x.requires_grad_() for x in given.values()], torch.randn_like(given["q"]), []
    for wrap in (torch.clone, WRAPPERS[wrapper]):
        out = aa.attention(**{key: wrap(x) if key == name else x for key, x in given.items()}, backend="triton")
        results.append([out, *torch.autograd.grad(out, leaves, wrap(grad) if name == "grad" else grad)])
    assert all(map(torch.equal, *results))


@pytest.mark.usefixtures("both_paths")
def test_every_other_operation_waits_for_a_collective():
    x, lse = inputs(DEVICE, (2, 4), heads=2, size=16)[0], torch.randn(2, 4, 2, device=DEVICE)
    mask, cos = torch.tensor([[1, 1, 0, 0], [1, 1, 1, 0]], device=DEVICE), torch.rand(4, 8, device=DEVICE)
    labels, offsets = torch.randint(16, (16,), device=DEVICE), torch.tensor([0, 3, 8], device=DEVICE).int()

    def results(wrap):
        tokens, indices, *_ = aa.unpad_input(x, wrap(mask))
        flat = x.flatten(0, 1)
        with aa.use_backends("triton,reference"):
            return (
                aa.pad_input(tokens, wrap(indices), 2, 4),
                aa.unpad(wrap(x), aa.Packing.from_mask(wrap(mask))),
                *aa.merge_attention([x, wrap(-x)], [lse, wrap(lse + 1)]),
                aa.topk_block_mask(x, wrap(x), block_size=2).grid,
                apply_rotary(x, wrap(cos), cos),
                *cross_entropy_loss(x.view(16, 16), wrap(labels)),
                flash_attn_varlen_func(flat, flat, flat, wrap(offsets), offsets, 5, 5),
            )

    assert all(map(torch.equal, results(torch.clone), results(Pending.apply)))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("backend", [None, "triton"])
@pytest.mark.parametrize(
    "wrap, named",
    [
        (lambda x: TwoTensor(x, x), "TwoTensor"),
        (lambda x: torch.nested.nested_tensor(list(x)), "nested"),
        (lambda x: torch.nested.nested_tensor(list(x), layout=torch.jagged), "nested"),
        (lambda x: x.to_sparse(), "sparse"),
    ],
)
def test_other_tensors_are_refused_by_name(wrap, named, backend):
    q, k, v = inputs(DEVICE, (2, 9))
    with pytest.raises(TypeError, match=f"k must .*{named}"):
        aa.attention(q, wrap(k), v, backend=backend)


def test_padding_refuses_a_nested_tensor_by_name():
    nested = torch.nested.nested_tensor([torch.ones(3, 2), torch.ones(1, 2)], layout=torch.jagged)
    with pytest.raises(TypeError, match="nested"):
        aa.unpad(nested, aa.Packing.from_lengths([3, 1]))


@pytest.mark.parametrize("function", [aa.attention, aa.sdpa])
def test_autograds_zeros_get_memory(function):
    q, k, v = inputs(device_for("triton"), (1, 9), heads=2, kv_heads=2, size=16)
    zeros = torch._efficientzerotensor(q.shape, dtype=q.dtype, device=q.device)
    with aa.use_backends("triton"):
        assert torch.equal(function(zeros, k, v), function(torch.zeros_like(q), k, v))


@pytest.mark.parametrize("name, good, bad", [("window", (3, 0), (3.0, 0)), ("softcap", 1.0, 1 + 0j)])
def test_an_option_of_the_wrong_type_is_refused_whatever_came_before(name, good, bad):
    tensors = inputs(DEVICE, (1, 9))
    aa.attention(*tensors, **{name: good})
    with pytest.raises(TypeError, match=name):
        aa.attention(*tensors, **{name: bad})
