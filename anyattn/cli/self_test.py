"""A quick numerical check of one backend, and of padding, against formulas in float64 on the CPU."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import anyattn as aa
from anyattn.backends.base import Backend

_LENGTHS = (70, 1, 0, 133)
_GRID, _NEIGHBORS = (9, 8), 3
# Relative to the largest value: several roundings of the dtype, and far below the effect of a wrong mask or scale.
_TOLERANCE = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float32: 4e-3}


class Check(NamedTuple):
    subject: str
    case: str
    status: str  # ok, wrong, failed (it raised) or refused
    detail: str


def _formula(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    """It shares no code with any backend, so it checks `reference` too."""
    k, v = (x.repeat_interleave(q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    scores = torch.einsum("...qhd,...khd->...hqk", q, k) / math.sqrt(q.shape[-1])
    return torch.einsum("...hqk,...khd->...qhd", scores.masked_fill(~visible, -math.inf).softmax(-1), v)


def _cases(backend: Backend, device: torch.device) -> Iterator[tuple[str, Any, Any, Tensor, Callable[..., Tensor]]]:
    """Name, the token axes of the queries and of the keys, which keys each query sees, and the call."""

    def attention(**options: Any) -> Callable[..., Tensor]:
        return lambda *tensors: aa.attention(*tensors, backend=backend.name, **options)

    if "attention" in backend.operations:
        distance = torch.arange(150) - torch.arange(90)[:, None] - 60
        mask = torch.rand(2, 1, 90, 150) < 0.7
        yield "dense", (2, 90), (2, 150), torch.tensor(True), attention()
        yield "causal", (2, 90), (2, 150), distance <= 0, attention(causal=True)
        yield "mask", (2, 90), (2, 150), mask, attention(mask=mask.to(device))
        sequence = torch.arange(len(_LENGTHS)).repeat_interleave(torch.tensor(_LENGTHS))
        visible, packing = (sequence[:, None] == sequence).tril(), aa.Packing.from_lengths(_LENGTHS)
        yield "packed", sequence.shape, sequence.shape, visible, attention(packing=packing, causal=True)
        windowed = attention(packing=packing, causal=True, window=(20, 0))
        yield "window", sequence.shape, sequence.shape, visible.triu(-20), windowed
    if "neighborhood" in backend.operations:
        centres = [torch.arange(size).clamp(_NEIGHBORS // 2, size - 1 - _NEIGHBORS // 2) for size in _GRID]
        near = [(torch.arange(len(centre)) - centre[:, None]).abs() <= _NEIGHBORS // 2 for centre in centres]

        def neighborhood(*tensors: Tensor) -> Tensor:
            q, k, v = (x.unflatten(1, _GRID) for x in tensors)
            return aa.neighborhood_attention(q, k, v, _NEIGHBORS, backend=backend.name).flatten(1, 2)

        tokens = 2, math.prod(_GRID)
        yield "neighborhood", tokens, tokens, torch.kron(*(x.int() for x in near)).bool(), neighborhood


def _results(function: Callable[..., Tensor], tensors: Sequence[Tensor], grad: Tensor | None) -> list[Tensor]:
    leaves = [x.detach().requires_grad_(grad is not None) for x in tensors]
    out = function(*leaves)
    gradients = () if grad is None else torch.autograd.grad(out, leaves, grad.to(out))
    return [x.detach().cpu().double() for x in (out, *gradients)]


def _served(function: Callable[..., Tensor], tensors: Sequence[Tensor], grad: Tensor) -> list[Tensor]:
    try:
        return _results(function, tensors, grad)
    except aa.BackendError:  # it may serve the call without gradients
        return _results(function, tensors, None)


def _judged(subject: str, case: str, tolerance: float, error: Callable[[], float]) -> Check:
    try:
        found = error()
    except aa.BackendError as refusal:
        return Check(subject, case, "refused", "; ".join(refusal.reasons.values()) or str(refusal))
    except Exception as failure:
        return Check(subject, case, "failed", f"{type(failure).__name__}: {failure}")
    status = "ok" if found <= tolerance else "wrong"
    return Check(subject, case, status, f"error {found:.1e}, limit {tolerance:.1e}")


def _largest_error(ours: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    errors = [((a - b).abs().max() / b.abs().max()).nan_to_num(math.inf).item() for a, b in zip(ours, exact)]
    return max(errors)


def check_backend(backend: Backend, device: torch.device, dtype: torch.dtype) -> Iterator[Check]:
    """Output and gradients, with grouped heads. Call it under a seed."""
    dtype = dtype if dtype in backend.dtypes else next(one for one in _TOLERANCE if one in backend.dtypes)
    tolerance = 0.1 if backend.lossy else _TOLERANCE[dtype]
    for case in _cases(backend, device):
        yield _judged(backend.name, case[0], tolerance, functools.partial(_attention_error, device, dtype, *case[1:]))
    if "merge" in backend.operations:
        yield _judged(backend.name, "merge", tolerance, functools.partial(_merge_error, device, dtype, backend.name))


def _attention_error(
    device: torch.device, dtype: torch.dtype, q_tokens: Any, k_tokens: Any, visible: Tensor, function: Any
) -> float:
    shapes = (*q_tokens, 4, 64), (*k_tokens, 2, 64), (*k_tokens, 2, 64), (*q_tokens, 4, 64)
    *tensors, grad = (torch.randn(shape).to(dtype) for shape in shapes)
    ours = _served(function, [x.to(device) for x in tensors], grad)
    exact = _results(lambda q, k, v: _formula(q, k, v, visible), [x.double() for x in tensors], grad)
    return _largest_error(ours, exact)


def _merge_error(device: torch.device, dtype: torch.dtype, name: str) -> float:
    tensors, grad = [torch.randn(2, 50, 4, 64).to(dtype), torch.randn(2, 50, 4)], torch.randn(50, 4, 64).to(dtype)
    ours = _served(lambda x, lse: aa.merge_attention(x, lse, backend=name)[0], [x.to(device) for x in tensors], grad)
    exact = _results(lambda x, lse: (x * lse.softmax(0)[..., None]).sum(0), [x.double() for x in tensors], grad)
    return _largest_error(ours, exact)


def check_padding(device: torch.device) -> Check:
    def error() -> float:
        x, grad, mask = torch.randn(3, 50, 24), torch.randn(3, 50, 24), torch.rand(3, 50) < 0.6
        packing = aa.Packing.from_mask(mask.to(device))
        ours = _results(lambda x: aa.pad(aa.unpad(x, packing), packing), [x.to(device)], grad)
        unpadded = _results(lambda x: aa.unpad(x, packing), [x.to(device)], None)
        exact = _results(lambda x: x * mask[..., None], [x], grad)
        return _largest_error([*ours, *unpadded], [*exact, x[mask].double()])

    return _judged("pad, unpad", "round trip", 0, error)


def check_sdpa(device: torch.device, dtype: torch.dtype) -> Check:
    def sdpa(*tensors: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in tensors)
        return aa.sdpa(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)

    description = (1, 300), (1, 300), torch.ones(300, 300, dtype=torch.bool).tril(), sdpa
    return _judged("sdpa", "causal", _TOLERANCE[dtype], lambda: _attention_error(device, dtype, *description))
