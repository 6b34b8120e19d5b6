"""Runs a call on a backend and compares it, gradients included, with the oracle in float64."""

import os

import pytest
import torch

import anyattn as aa
from anyattn.backends import registry
from tests import duties, oracle

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
REQUIRED = set("".join(os.environ.get("ANYATTN_TEST_BACKENDS", "reference").lower().split()).split(",")) - {""}
if unknown := REQUIRED - set(registry.backends()):
    raise ValueError(f"ANYATTN_TEST_BACKENDS names unknown backends: {sorted(unknown)}")
BACKENDS = [
    name
    for name, backend in registry.backends().items()
    if "attention" in backend.operations
    and not backend.lossy
    and name != "flex"  # each option would cost flex a compile
    if name in REQUIRED or name in aa.current_platform().backend_names or name == "cpu"
]
# Triton's interpreter computes bfloat16 wrongly.
HALF = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16
SLACK = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
_CANCELLED = 1e-12


def device_for(backend):
    """Skips a backend that this machine lacks, or fails if the run requires it."""
    if reason := next(info.reason for info in aa.list_backends() if info.name == backend):
        (pytest.fail if backend in REQUIRED else pytest.skip)(f"{backend}: {reason}")
    return torch.device("cpu") if backend == "cpu" else DEVICE


def require(backend, *tensors, **options):
    """Skips a call that the backend refuses, or fails if `duties` says that it must serve it."""
    route = aa.explain(*tensors, backend=backend, **options)
    if route.backend is None:
        outcome = pytest.fail if duties.must_serve(backend, *tensors, **options) else pytest.skip
        outcome(f"{backend}: {route.refusals[backend]}")


def attend(backend, *tensors, **options):
    require(backend, *tensors, **options)
    return aa.attention(*tensors, backend=backend, **options)


def inputs(device, q_shape, k_shape=None, *, heads=4, kv_heads=2, size=64, value_size=None, dtype=HALF):
    """Random q, k and v whose token axes have these shapes."""
    k_shape = k_shape or q_shape
    shapes = (*q_shape, heads, size), (*k_shape, kv_heads, size), (*k_shape, kv_heads, value_size or size)
    return [torch.randn(shape).to(device, dtype) for shape in shapes]


def assert_close(ours, exact, plain, name="", steps=1):
    """At most twice the error of plain torch in the same precision, plus a rounding step of the largest value."""
    assert ours.shape == exact.shape, name
    finite = exact.isfinite()
    assert torch.equal(ours[~finite].double(), exact[~finite]), name
    if finite.any():
        error, plain_error = ((x.double() - exact)[finite].nan_to_num(torch.inf).abs().max() for x in (ours, plain))
        largest = exact[finite].abs().max()
        # A sum that cancels whole, such as dq against a single key, has only the size of its terms to go by.
        magnitude = largest if largest > _CANCELLED else 1
        plain_error = plain_error if plain_error < magnitude else 0  # where plain torch fails, it excuses nothing
        allowed = 2 * plain_error + steps * SLACK[plain.dtype] * magnitude
        assert error <= allowed, f"{name}: error {error:.3g} is above {allowed:.3g}"


def compare(ours, definition, tensors, names=None, lse_grad=False, least_steps=1):
    """Both functions map `tensors` to (out, lse or None). The results and every tensor's gradient must agree."""
    dtype, results, grads = tensors[0].dtype, [], None
    for function, cast in ((ours, None), (definition, torch.float64), (definition, None)):
        leaves = [x.detach().to(cast or x.dtype).requires_grad_() for x in tensors]
        out, lse = function(*leaves)
        grads = grads or [torch.randn_like(out), torch.randn(out.shape[:-1], device=out.device)]
        loss = (out * grads[0]).sum() + ((lse.nan_to_num(0, 0, 0) * grads[1]).sum() if lse_grad else 0)
        results.append([out, lse, *torch.autograd.grad(loss, leaves, materialize_grads=True)])
    assert results[0][0].dtype == dtype
    for name, got, exact, plain in zip(["out", "lse", *(names or ["dq", "dk", "dv"])], *results):
        steps = 8 if name in ("bias", "sinks") else least_steps  # these sum the output's rounding over many rows
        steps += lse_grad and name in ("dq", "dk")  # fused operators take the LSE's gradient in the inputs' precision
        if got is not None:
            assert_close(got.detach(), exact.detach(), plain.detach().to(dtype), name, steps)


def check(backend, q, k, v, *, lengths=None, kv_lengths=None, lse_grad=False, deterministic=False, **options):
    """One call against the oracle. Sinks, and a bias that requires it, have their gradients checked too."""
    learned = [
        name for name in ("bias", "sinks") if name in options and (name == "sinks" or options[name].requires_grad)
    ]
    packed = {
        name: aa.Packing.from_lengths(value)
        for name, value in (("packing", lengths), ("kv_packing", kv_lengths))
        if value is not None
    }

    def ours(q, k, v, *extra):
        given = {**options, **dict(zip(learned, extra)), **packed, "deterministic": deterministic}
        if lse_grad:
            return attend(backend, q, k, v, return_lse=True, **given)
        return attend(backend, q, k, v, **given), None

    def definition(q, k, v, *extra):
        given = {**options, **dict(zip(learned, extra))}
        if (blocks := given.pop("block_mask", None)) is not None:
            rows, keys = blocks.block_size
            grid = blocks.grid.repeat_interleave(rows, 2).repeat_interleave(keys, 3)[:, :, : q.shape[1], : k.shape[1]]
            given["mask"] = grid & given.get("mask", True)
        return oracle.attention(q, k, v, lengths=lengths, kv_lengths=kv_lengths, **given)

    names = ["dq", "dk", "dv", *learned]
    compare(ours, definition, [q, k, v, *(options[name] for name in learned)], names, lse_grad)
