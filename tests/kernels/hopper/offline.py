"""Compiles the Gluon kernels for the H100 without one, and fails if a kernel would not fit or is unsound.

    python -m tests.kernels.hopper.offline

It needs a process of its own, without TRITON_INTERPRET, and takes whichever Triton comes first on the path.
"""

import re
import sys

import torch
import triton

import anyattn as aa
from anyattn.backends.hopper import backend, self_check
from anyattn.core.describe import describe
from anyattn.core.dropout import draw_noise
from anyattn.dispatch.placement import placed
from anyattn.kernels import launch
from anyattn.kernels.hopper.primitives import FIRST_FREE_BARRIER
from anyattn.kernels.plan import Plan
from tests.offline import Driver, meta
from tests.sass import listing_of, overwritten_operands, stray_descriptors, undefined_reads

SHARED_BYTES, RESERVED_BYTES = 228 * 1024, 1024  # of an SM, and of each program on it
MOST_SPILLED_BYTES = 256
OFFSETS, BIAS = meta(4, dtype=torch.int32), meta(1, 8, 512, 512).requires_grad_()
OWN_BIAS = meta(2, 8, 512, 512).requires_grad_()
TREE = aa.Packing(OFFSETS, meta(3, 3, dtype=torch.int32))
WIDE = {"packing": aa.Packing(OFFSETS), "softcap": 30.0, "sinks": meta(8)}
# (tokens, head size, value size, dtype, options)
SAMPLE = [  # has every kernel
    ((2, 4096), 64, 64, torch.float16, {}),
    ((2, 512), 64, 64, torch.bfloat16, {"mask": meta(2, 1, 1, 512, dtype=torch.bool), "dropout": 0.1, "bias": BIAS}),
    ((999,), 256, 256, torch.bfloat16, WIDE),
    ((2, 512), 512, 512, torch.bfloat16, {}),
]
CASES = [
    *SAMPLE,
    ((2, 1), 64, 64, torch.float16, {"bias": meta(1, 8, 1, 1).requires_grad_()}),
    ((2, 512), 64, 64, torch.bfloat16, {"causal": False, "dropout": 0.1, "bias": OWN_BIAS}),
    ((2048,), 320, 320, torch.float16, {"packing": aa.Packing(OFFSETS[:2]), "dropout": 0.1}),
    ((2, 200), 64, 64, torch.float16, {"causal": False}),  # the most branches in a step
    ((999,), 64, 64, torch.bfloat16, {"packing": aa.Packing(OFFSETS), "window": (127, 0), "sinks": meta(8)}),
    ((1, 2304), 128, 128, torch.bfloat16, {"causal": False}),  # the last wave is cut
    ((2, 512), 128, 128, torch.bfloat16, {"mask": meta(2, 1, 512, 512, dtype=torch.bool), "softcap": 30.0}),
    ((999,), 96, 96, torch.bfloat16, {"packing": TREE}),
    ((999,), 256, 256, torch.bfloat16, {"packing": TREE, "window": (127, 0)}),
    ((2, 512), 128, 128, torch.bfloat16, {"mask": aa.RangeMask(*[meta(1, 512, 2, dtype=torch.int32)] * 2)}),
    ((999,), 80, 80, torch.bfloat16, {"packing": aa.Packing(OFFSETS), "alibi_slopes": meta(8)}),
    ((2, 384), 64, 64, torch.bfloat16, {"causal": False, "bias": meta(2, 1, 1, 384), "dropout": 0.1, "sinks": meta(8)}),
    ((2, 512), 128, 128, torch.bfloat16, {"causal": False, "bias": meta(2, 1, 512, 512), "dropout": 0.1}),
    ((2, 512), 256, 256, torch.bfloat16, {"mask": meta(2, 1, 512, 512, dtype=torch.bool), "dropout": 0.1}),
    ((2, 700), 32, 32, torch.bfloat16, {"alibi_slopes": meta(8)}),
    ((999,), 192, 128, torch.bfloat16, {"packing": aa.Packing.from_lengths([999])}),
    ((999,), 256, 256, torch.bfloat16, {**WIDE, "deterministic": True}),  # with no workspace
]


def faults(kernel):
    listing = listing_of(kernel)
    programs = 2**16 // (kernel.metadata.maxnreg * 256) if kernel.metadata.maxnreg else 1  # that share an SM
    if (kernel.metadata.shared + RESERVED_BYTES) * programs > SHARED_BYTES:
        yield f"needs {kernel.metadata.shared} bytes of shared memory"
    yield from (f"reads an undefined register at {read}" for read in undefined_reads(listing))
    yield from (f"has no descriptor on some path to {product}" for product in stray_descriptors(listing))
    yield from (f"overwrites a running product's operand at {write}" for write in overwritten_operands(listing))
    if "warp_specialize" in kernel.asm["ttgir"]:
        yield from barrier_faults(kernel)
    if self_check.has_run_on_hardware():  # the releases that it is tuned for
        if (spilled := int(re.search(r"STACK:(\d+)", listing)[1])) > MOST_SPILLED_BYTES:
            yield f"spills {spilled} bytes"
        if listing.count("WARPGROUP.DEPBAR") != kernel.asm["ptx"].count("wgmma.wait_group"):
            yield "has waits that ptxas added, so its matmuls do not overlap"


def barrier_faults(kernel):
    specialized = re.search(r"warp_specialize.*?partition0", kernel.asm["ttgir"], re.DOTALL)[0]
    used = set(re.findall(r"%[\w#]+", specialized))  # given to the other partitions, or named by the first
    used |= {
        whole for part, whole in re.findall(r"(%\w+) = ttg.memdesc_index (%\w+)", kernel.asm["ttgir"]) if part in used
    }
    for barrier in re.findall(r"(%\w+) = ttg.local_alloc : \(\) -> !ttg.memdesc<\d+x1xi64", kernel.asm["ttgir"]):
        if barrier not in used:
            yield f"never uses the barrier {barrier}, whose state would turn up in another buffer"
    numbers = re.findall(r"^\s*(?:bar|barrier)\.sync\s+(\d+)", kernel.asm["ptx"], re.MULTILINE)
    if max(map(int, numbers)) >= FIRST_FREE_BARRIER.value:
        yield "has one of its numbered barriers taken by the compiler"


def main():
    triton.runtime.driver.set_active(Driver("sm90"))
    compile_kernel, found = launch.Variant.compile, []

    def inspect(variant):
        compiled = compile_kernel(variant)
        if type(variant.kernel).__name__.startswith("Gluon") or "materialized" in variant.kernel.fn.__module__:
            found.extend(
                f"{compiled.name} {variant.examples[-1]} {variant.constants} {fault}" for fault in faults(compiled)
            )
            print(f"Triton {triton.__version__} built {compiled.name}", flush=True)

    launch.Variant.compile, Plan.rehearse = inspect, lambda *given: None  # each case is for the kernels that it runs
    for tokens, size, value_size, dtype, options in SAMPLE if "--sample" in sys.argv else CASES:
        q, k, v = (meta(*tokens, *head, dtype=dtype) for head in ((8, size), (2, size), (2, value_size)))
        call = describe(q, k, v, **{"causal": True} | options)
        call = placed(call._replace(noise=draw_noise(q, k)) if call.dropout else call)
        attended = backend.forward(call)
        backend.backward(call, attended, attended.out, None if call.sinks is None else attended.lse)
    raise SystemExit("\n".join(found) or None)


if __name__ == "__main__":
    main()
