"""What torch knows of a tensor's memory and edits, and its cheapest ways to make a tensor."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import _C, Tensor

_guards: Any = _C._dynamo.guards

# `(x, shape, strides, elements to skip)`: x's memory in another layout, as a tensor that autograd does not tie to x.
reinterpret = _guards._reinterpret_tensor
# `(shape, strides, dtype)` on the current GPU. It takes less than half of `torch.empty`'s time, unseen by modes.
empty_on_gpu = _guards._empty_strided_cuda
check_size = torch._check  # a compiled graph checks it when it runs


def assert_on_device(condition: Tensor, message: str) -> None:
    _there_or_on_host(torch._assert_async, condition, message)


def running_max(x: Tensor, axis: int) -> Tensor:
    return _there_or_on_host(torch.cummax, x, axis).values.to(x.device)


def _there_or_on_host(operator: Callable[..., Any], x: Tensor, argument: Any) -> Any:
    """For the operators that some devices lack, as MPS does in torch 2.7."""
    try:
        return operator(x, argument)
    except NotImplementedError:
        return operator(x.cpu(), argument)


def current_gpu() -> int:
    return _C._cuda_getDevice()


def version(x: Tensor) -> int | None:
    """A count of the edits made through torch, or None for a tensor from inference mode, which has none."""
    return None if x.is_inference() else x._version


def is_view(x: Tensor) -> bool:
    return x._is_view()


def is_fake(x: Tensor) -> bool:
    return torch._subclasses.fake_tensor.is_fake(x)


def has_storage(x: Tensor) -> bool:
    """False for the wrappers of vmap and `torch.func`."""
    return _C._has_storage(x) and not _C._functorch.is_functorch_wrapped_tensor(x)


def as_list(x: Tensor) -> Any:
    """`x.tolist()`, whatever transform or dispatch mode is running."""
    if type(x) is not Tensor:
        return x.tolist()
    with _C._DisableFuncTorch(), _C._DisableTorchDispatch():
        if (values := torch.func.debug_unwrap(x)).dim() != x.dim():
            raise ValueError("vmap cannot batch a packing's offsets, which the host reads: batch a mask instead")
        return values.tolist()


def unbatched(x: Tensor) -> Tensor:
    """Under vmap, the values of every sample at once."""
    return x if torch.compiler.is_compiling() else torch.func.debug_unwrap(x)


def is_wrapper(x: Tensor) -> bool:
    """Whether x is of a subclass that implements its own operations, so that its address means nothing."""
    return type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_traced_wrapper(x: Tensor) -> bool:
    """The wrappers that torch's own tracers use."""
    return isinstance(x, (torch._subclasses.FakeTensor, torch._subclasses.functional_tensor.FunctionalTensor))


def is_pending_collective(x: Tensor) -> bool:
    """Whether x is the result of a functional collective, on which `.wait()` gives a plain tensor."""
    module = sys.modules.get("torch.distributed._functional_collectives")
    return module is not None and isinstance(x, module.AsyncCollectiveTensor)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without the Python that serves `torch.func`, for tensors that are known to have memory."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def is_zeros(x: Tensor) -> bool:
    """Whether x is one of autograd's tensors of zeros, which have no memory."""
    return x._is_zerotensor()
