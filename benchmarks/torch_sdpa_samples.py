"""Runs torch's own samples of `scaled_dot_product_attention` through `anyattn.sdpa`, on each backend in turn.

    pip install expecttest  # torch's test helpers import it
    python benchmarks/torch_sdpa_samples.py [--dtype float16 ...] [default | backend ...]

Outputs and gradients are compared with torch's math backend in float64. The error may be twice that of the same
formula in the sample's own dtype, plus a rounding step.
"""

import argparse
import sys
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.common_methods_invocations import op_db

import anyattn as aa

DEVICE = aa.current_platform().device
SLACK = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in SLACK}


def ours(*tensors: Tensor, **options: Any) -> Tensor:
    torch.manual_seed(0)
    return aa.sdpa(*tensors, **options)


def formula(dtype: torch.dtype, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """With dropout, the weights that `ours` keeps are read from a call on one-hot values."""
    one_hot = torch.eye(*v.shape[-2:]).to(v).expand_as(v).contiguous()
    rate, mask = options["dropout_p"], options.get("attn_mask")
    with sdpa_kernel(SDPBackend.MATH):
        operands = (x if x is None else x.to(dtype) for x in (q, k, one_hot, mask))
        weights = torch.nn.functional.scaled_dot_product_attention(*operands, is_causal=options["is_causal"])
    if rate:
        weights = weights * (ours(q * 0, k, one_hot, **options) != 0) / (1 - rate)
    return weights[..., : v.shape[-2]] @ v.to(dtype)


def outcome(sample: Any) -> str:
    tensors = [sample.input, *sample.args]
    leaves = tensors + [x for x in sample.kwargs.values() if isinstance(x, Tensor)]
    try:
        got = ours(*tensors, **sample.kwargs)
    except aa.BackendError:
        return "refused"
    outs = got, *(formula(dtype, *tensors, **sample.kwargs) for dtype in (got.dtype, torch.float64))
    grad = torch.randn_like(got)
    results = ((out.detach(), *torch.autograd.grad(out, leaves, grad.to(out.dtype))) for out in outs)
    for name, mine, plain, exact in zip(("out", "dq", "dk", "dv", "dmask"), *results):
        error = (mine - exact).abs().max()
        allowed = 2 * (plain - exact).abs().max() + SLACK[got.dtype] * exact.abs().max().clamp(min=1)
        if not error <= allowed:
            print(f"  {got.dtype} {tuple(got.shape)} {list(sample.kwargs)}: {name} errs by {error:.3g} > {allowed:.3g}")
            return "FAILED"
    return "passed"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("backends", nargs="*", default=["default"])
    parser.add_argument("--dtype", action="append", choices=DTYPES)
    arguments = parser.parse_args()
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    info = next(op for op in op_db if op.name == "nn.functional.scaled_dot_product_attention")
    dtypes = [DTYPES[name] for name in arguments.dtype or DTYPES]
    samples = [sample for dtype in dtypes for sample in info.sample_inputs(DEVICE.type, dtype, requires_grad=True)]
    print(f"torch {torch.__version__} on {DEVICE}: {len(samples)} samples")
    failed = 0
    for backends in arguments.backends:
        with aa.use_backends("" if backends == "default" else backends):
            counts = Counter(map(outcome, samples))
        print(f"{backends}: {dict(counts)}")
        failed += counts["FAILED"]
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
