"""Each private name still means what the package takes it to."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.utils.flop_counter import FlopCounterMode

from anyattn.compat import modes, sdpa, tensors

X = torch.arange(6.0)


def test_each_watcher_ends_eager_mode():
    seen = []

    def look(x):
        seen.append((modes.is_eager(), modes.is_transformed(), modes.is_traced(x), modes.is_plain(x)))
        return x + 1

    look(X)
    torch.vmap(look)(X)
    with forward_ad.dual_level():
        look(X)
    with FlopCounterMode(display=False):
        look(X)
        assert len(modes.active_dispatch_modes()) == 1
    transformed = False, True, False, False
    assert seen == [(True, False, False, True), transformed, transformed, (False, False, True, False)]


def test_switches_are_seen():
    with torch.autocast("cpu"):
        assert modes.is_any_autocast_enabled()
    assert not (modes.is_any_autocast_enabled() or modes.is_deterministic() or modes.is_jit_tracing())
    before, x = sdpa.switches(True), torch.ones(1, 1, 4, 8)
    with sdpa_kernel(SDPBackend.MATH):
        assert sdpa.switches(True) != before
        assert sdpa.chosen_kernel(x, x, x, None, 0.0, False, None, False) == SDPBackend.MATH.value


def test_a_backward_that_is_batched_needs_a_graph():
    seen, x = [], X.clone().requires_grad_()
    y = x * 2
    y.register_hook(lambda grad: seen.append(modes.needs_graph(grad)))
    torch.autograd.grad(y, x, X, retain_graph=True)
    torch.autograd.grad(y, x, torch.eye(6), is_grads_batched=True)
    assert seen == [False, True]


def test_reinterpreting_counts_from_the_tensors_own_start():
    x = tensors.reinterpret(X[1:], (2, 2), (2, 1), 1)
    assert x.tolist() == [[2, 3], [4, 5]] and not tensors.is_view(x) and tensors.is_view(X[1:])


def test_edits_are_counted_outside_inference_mode():
    x = X.clone()
    before = tensors.version(x)
    assert tensors.version(x.add_(1)) == before + 1
    with torch.inference_mode():
        assert tensors.version(x + 1) is None


def test_tensors_without_memory_are_known():
    with FakeTensorMode(allow_non_fake_inputs=True):
        fake, listed = torch.empty(2), tensors.as_list(X)
    assert (
        listed == X.tolist() and tensors.is_fake(fake) and tensors.is_wrapper(fake) and tensors.is_traced_wrapper(fake)
    )
    assert not (tensors.is_fake(X) or tensors.is_wrapper(torch.nn.Parameter(X)) or tensors.is_zeros(X))
    assert tensors.is_zeros(torch._efficientzerotensor(2))
    assert torch.vmap(lambda x: x + tensors.has_storage(x))(X).equal(X) and tensors.has_storage(X)


def test_assertions_raise_on_the_host():
    with pytest.raises(RuntimeError, match="too small"):
        tensors.assert_on_device(torch.tensor(False), "too small")
    with pytest.raises(RuntimeError):
        tensors.check_size(False)


def test_a_causal_bias_gives_its_mask():
    assert sdpa.causal_bias_as_mask(causal_lower_right(1, 2), X.device).tolist() == [[True, True]]


@pytest.mark.gpu
def test_the_gpus_stream_and_allocator():
    x = tensors.empty_on_gpu((2, 3), (1, 2), torch.int8)
    assert (x.stride(), x.dtype, x.device.index) == ((1, 2), torch.int8, tensors.current_gpu())
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert modes.eager_stream(x.device) == stream.cuda_stream
