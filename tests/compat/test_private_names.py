"""The private names behind the platforms, the vendors' backends and the sdpa patch still mean what we take them to."""

import inspect

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from anyattn.compat import devices, interception, modes, operators, scopes

KEYWORDS = {
    "flash_forward": "scale window_size_left window_size_right",
    "flash_backward": "scale window_size_left window_size_right",
    "efficient_forward": "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k custom_mask_type compute_log_sumexp",
    "efficient_backward": "bias cu_seqlens_q logsumexp philox_seed philox_offset bias_requires_grad num_splits_key",
    "cudnn_backward": "grad_out logsumexp philox_seed philox_offset attn_bias cum_seq_q cum_seq_k max_q max_k",
}


@pytest.mark.parametrize("name", KEYWORDS)
def test_a_gpu_operator_takes_our_keywords(name):
    assert {*KEYWORDS[name].split()} <= {one.name for one in getattr(operators, name)._schema.arguments}


def test_the_cpu_operators_compute_attention():
    q, k = torch.randn(1, 4, 5, 8), torch.randn(1, 2 if operators.CPU_TAKES_GROUPED_HEADS else 4, 7, 8)
    scores = q @ k.repeat_interleave(4 // k.shape[1], 1).mT * 8**-0.5
    out, lse = operators.cpu_forward(q, k, k)
    torch.testing.assert_close(
        (out, lse), (torch.nn.functional.scaled_dot_product_attention(q, k, k, enable_gqa=True), scores.logsumexp(-1))
    )
    weights, grad = scores.requires_grad_().softmax(-1), torch.randn_like(scores)
    expected = torch.autograd.grad(weights, scores, grad)[0]
    torch.testing.assert_close(operators.softmax_backward(grad, weights, -1, torch.float32), expected)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_multiplies():
    x, weight = torch.randn(1, 4, 8), torch.randn(5, 8)
    torch.testing.assert_close(operators.onednn_linear(x, weight), x @ weight.T)
    assert isinstance(operators.onednn_has_bfloat16(), bool)


def test_the_device_names_exist():
    from torch._dynamo import device_interface  # noqa: F401
    from torch._inductor import config
    from torch._inductor.runtime import hints  # noqa: F401

    devices.forget_cached_properties()
    assert devices.cudnn_enabled() == torch.backends.cudnn.enabled
    assert devices.PROPERTIES_GETTER in inspect.getsource(torch.cuda.get_device_properties)
    assert (devices.static_launcher_setting() is not None) == hasattr(config, "use_static_cuda_launcher")
    first, *copies = [hasattr(owner, name) for owner, name, _ in devices.stream_getter_holders()]
    assert first == torch.backends.cuda.is_built() and copies == [True, True]


def test_a_mode_comes_before_a_subclass():
    class Marked(torch.Tensor):
        pass

    class Mode(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func

    arguments = torch.ones(1), torch.ones(1).as_subclass(Marked)
    assert interception.first_interceptor(arguments) is Marked and not interception.is_intercepted(arguments[:1])
    with Mode() as mode:
        assert interception.first_interceptor(arguments) is mode and interception.is_intercepted(())
        assert interception.intercept(print, (), arguments, {}) is print


def test_autograd_can_be_had_back_inside_an_operator():
    x = torch.ones(1, requires_grad=True)
    with torch._C._AutoDispatchBelowAutograd():
        assert not (2 * x).requires_grad
        with scopes.with_autograd():
            assert (2 * x).requires_grad


def test_an_autograd_kernel_knows_what_comes_after_it():
    library, seen = torch.library.Library("anyattn_test", "FRAGMENT"), []

    def with_autograd(keys, x):
        seen.append(modes.is_last_before_the_device(keys))
        with scopes.without_autograd():
            return torch.ops.anyattn_test.double(x)

    library.define("double(Tensor x) -> Tensor")
    library.impl("double", lambda x: 2 * x, "CompositeExplicitAutograd")
    library.impl("double", with_autograd, "Autograd", with_keyset=True)
    x = torch.ones(1, requires_grad=True)
    assert not torch.ops.anyattn_test.double(x).requires_grad
    with FlopCounterMode(display=False):
        torch.ops.anyattn_test.double(x)
    assert torch.ops.anyattn_test.double(torch.full((1,), 1j).conj().imag).item() == -2
    assert seen == [True, False, False]


def test_a_constant_function_runs_only_while_it_is_traced():
    runs = []

    @scopes.constant_when_traced
    def size():
        runs.append(1)
        return 3

    compiled = torch.compile(lambda x: x * size(), fullgraph=True, backend="eager")
    assert [compiled(torch.ones(())).item() for _ in range(3)] == [3] * 3 and len(runs) == 1
