"""Compiles our Triton kernels for GPUs that are not there, and prints one JSON line of what each kernel needs.

    python -m tests.offline gfx942 gfx950 [--binaries]

It needs a process of its own, without TRITON_INTERPRET.
"""

import argparse
import contextlib
import json
import re
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import triton
from triton._C.libtriton import amd, ir, nvidia
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import anyattn as aa
from anyattn.backends.triton import backend as attention
from anyattn.core.describe import describe
from anyattn.core.dropout import draw_noise
from anyattn.dispatch import cache
from anyattn.dispatch.launchers import run
from anyattn.dispatch.placement import placed
from anyattn.kernels import launch
from anyattn.kernels.common import append, checks, cross_entropy, merge, rotary, rows, tiles
from anyattn.kernels.portable import configs, tables, topk
from anyattn.ops.cross_entropy import Labelling
from tests.sass import listing_of, overwritten_operands, undefined_reads

HALF = torch.bfloat16
MAX_HEAD_SIZE = 512


def meta(*shape, dtype=HALF):
    return torch.empty(shape, dtype=dtype, device="meta")


def train(head_bytes, q_tokens=(4, 4096), k_tokens=None, dtype=HALF, short_by=0, **options):
    dtype = torch.float32 if head_bytes > 2 * MAX_HEAD_SIZE else dtype  # no other type has heads that wide
    size = head_bytes // dtype.itemsize - short_by
    q, k = meta(*q_tokens, 8, size, dtype=dtype).requires_grad_(), meta(*(k_tokens or q_tokens), 2, size, dtype=dtype)
    call = describe(q, k, k, **options)
    call = placed(call._replace(noise=draw_noise(q, k)) if call.dropout else call)
    with torch.no_grad():
        attended = attention.forward(call)
        attention.backward(call, attended, torch.empty_like(q), attended.lse if call.return_lse else None)


def decode(head_bytes):
    size, dtype = head_bytes // 2, HALF
    if size > MAX_HEAD_SIZE:
        size, dtype = size // 2, torch.float32
    attention.forward(describe(meta(1, 1, 8, size, dtype=dtype), *[meta(1, 4096, 2, size, dtype=dtype)] * 2))


PACKED = {"q_tokens": (16384,), "packing": aa.Packing(meta(51, dtype=torch.int32)), "causal": True}
TREE = aa.Packing(meta(51, dtype=torch.int32), meta(50, 3, dtype=torch.int32))
LEARNED_BIAS = {"bias": meta(1, 8, 4096, 4096, dtype=torch.float32).requires_grad_()}
SCORES = {"softcap": 30.0, "sinks": meta(8), "alibi_slopes": meta(8), "dropout": 0.1, "return_lse": True}
MASK = {"mask": meta(4, 1, 4096, 4096, dtype=torch.bool), "window": (99, 0)}
EVERY_OPTION = {**SCORES, **MASK, "bias": meta(1, 8, 4096, 4096, dtype=torch.float32)}
CASES = {
    "packed": partial(train, **PACKED),
    "decoding": decode,
    "cross": partial(train, q_tokens=(1, 4096), k_tokens=(1, 77)),
    "scores": partial(train, **PACKED, **SCORES),
    "listed": partial(train, **MASK, **SCORES),
    "bias": partial(train, **LEARNED_BIAS),
    "every_option": partial(train, **EVERY_OPTION),
    "dense": partial(train, causal=True),
    "blocks": partial(train, block_mask=aa.BlockMask(meta(1, 8, 32, 32, dtype=torch.bool), 128)),
    "ranges": partial(train, **PACKED, mask=aa.RangeMask(*[meta(16384, 2, dtype=torch.int32)] * 2)),
    "tree": partial(train, **{**PACKED, "packing": TREE}, window=(99, 0), alibi_slopes=meta(8)),
    "odd_size": partial(train, **PACKED, short_by=1),
    "float32": partial(train, **PACKED, dtype=torch.float32),
    "float32_bias": partial(train, **LEARNED_BIAS, dtype=torch.float32),
    "float32_every_option": partial(train, **EVERY_OPTION, dtype=torch.float32),
}
# Where a row comes near its limit, one of these needs the most shared memory.
WORST_CASES = ("packed", "listed", "bias", "float32_every_option")
# These have code of their own, and are built to the end at one head size. Triton 3.3 has failed on the first two alone.
OTHER_CASES = ("decoding", "cross", "ranges", "tree")


def others():
    """Decoding, the block scan, padding, merging, rotary, the loss, top-k blocks and checks."""
    with torch.no_grad():
        blocks = aa.BlockMask(meta(1, 1, 1, 32, dtype=torch.bool), 128)
        attention.forward(describe(meta(1, 1, 8, 64), *[meta(1, 4096, 2, 64)] * 2, block_mask=blocks))
    rows.gather_rows(meta(4, 512, 1024), 2, meta(999, dtype=torch.int64))
    with mock.patch.object(torch.Tensor, "tolist", lambda lengths: [1]):
        rows.mask_maps(meta(4, 512, dtype=torch.bool))
    out, lse = meta(2, 512, 8, 128), meta(2, 512, 8, dtype=torch.float32)
    run(merge.forward, out, out, lse, lse, out.dtype, lse.dtype)
    run(merge.backward, out, lse, out, out, lse, lse)
    run(rotary.rotate_into, out, out, meta(512, 64), meta(512, 64), 0, False, False)
    logits, labels, how = meta(64, 32000), meta(64, dtype=torch.int64), Labelling(1.0, 1.0, 0.0, -100, 0)
    statistics, losses, _ = run(cross_entropy.statistics, logits, labels, None, *how)
    run(cross_entropy.gradient, logits, logits, labels, losses, statistics, *how)
    flags = meta(1, 1, 4, 8, dtype=torch.bool)
    run(topk.grid, out, out, flags, flags, 128, 64, False, 1, 4)
    filled, table, pages = meta(2, dtype=torch.int32), meta(2, 9, dtype=torch.int32), meta(18, 256, 8, 128)
    if checks.suits(filled.device):
        checks.require_offsets(filled, 9)
        checks.comparer(filled.device, filled.dtype)(filled, filled)
        run(append.prepare_step, out, pages, pages, out, out, None, None, filled, filled, table, 99, False)


def forget_kernels():
    """A variant compiles once for the meta device, whatever target that stands for."""
    for table in (launch._variants, launch.rehearsed, cache):
        table.clear()
    for remembered in (tiles._filler, rows._mover, rows._scanners, checks._validator, checks.comparer, checks.suits):
        remembered.cache_clear()


class Driver:
    def __init__(self, arch):
        self.number = list(tables.TARGETS).index(arch)  # Triton keeps its compiled kernels by device
        if arch.startswith("sm"):
            self.target = GPUTarget("cuda", int(arch[2:]), 32)
        else:
            self.target = GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return self.number

    def get_current_stream(self, device):
        return 0


class Allocated(Exception):
    pass


class Compiler:
    """Stands in for `Variant.compile`. Two short cuts make every row of every table affordable."""

    def __init__(self, folder):
        self.folder, self.compile, self.make_ir = Path(folder), launch.Variant.compile, ASTSource.make_ir
        self.labels, self.binary, self.module = {}, False, None

    def shared_front_end(self, source, *arguments):
        """Targets of one vendor that share a table also share the slowest step, from Python to Triton's IR."""
        path, context = self.folder / f"{self.labels['target'][0]}{source.hash()}.ttir", arguments[-1]
        if not path.exists():
            path.write_text(str(self.make_ir(source, *arguments)))
        self.module = ir.parse_mlir_module(str(path), context)
        self.module.context = context
        return self.module

    def stop_once_allocated(self, passes, *options):
        """Takes the place of the lowering to LLVM, which comes after shared memory is laid out."""
        passes.run(self.module, *["allocate"] * (launch.TRITON_VERSION >= (3, 6)))
        raise Allocated

    def __call__(self, variant):
        needs, constants = {"kernel": variant.name, **self.labels}, variant.constants
        if config := dict(zip(variant.kernel.arg_names, variant.examples)).get("config"):
            needs["tile"] = (
                config.BLOCK_M.value,
                config.BLOCK_N.value,
                constants.get("num_warps"),
                constants.get("num_stages"),
            )
        with contextlib.ExitStack() as patches:
            if self.binary or not config:  # a small kernel may come up in just one case
                needs |= self.measured(self.compile(variant))
            else:
                patches.enter_context(mock.patch.object(ASTSource, "make_ir", lambda *a: self.shared_front_end(*a)))
                for vendor in (amd, nvidia):
                    lowering = mock.patch.object(vendor.passes.ttgpuir, "add_to_llvmir", self.stop_once_allocated)
                    patches.enter_context(lowering)
                with contextlib.suppress(Allocated):
                    needs |= self.measured(self.compile(variant))  # it was built before
                if "shared" not in needs:
                    needs["shared"] = self.module.get_int_attr("ttg.shared")
                    needs["tensor_memory"] = self.module.get_int_attr("ttg.tensor_memory_size")
        print(json.dumps(needs), flush=True)

    def measured(self, compiled):
        metadata = compiled.metadata
        assert metadata.target == triton.runtime.driver.active.get_current_target()
        needs = {"shared": metadata.shared, "tensor_memory": getattr(metadata, "tmem_size", None)}
        needs |= {"asserts": "tt.assert" in compiled.asm["ttir"], "fused": metadata.enable_fp_fusion}
        if "hsaco" in compiled.asm:
            registers = int(re.search(r"\.vgpr_spill_count:\s*(\d+)", compiled.asm["amdgcn"])[1])
            return needs | {"spilled_bytes": 4 * registers}
        hopper = metadata.target.arch == 90
        dump = listing_of(compiled, instructions=hopper)
        needs["spilled_bytes"] = int(re.search(r"STACK:(\d+)", dump)[1])
        needs["registers"] = int(re.search(r"REG:(\d+)", dump)[1])
        if hopper:
            needs |= {"wgmma": "HGMMA" in dump, "faults": undefined_reads(dump) + overwritten_operands(dump)}
        return needs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="+", choices=tables.TARGETS)
    parser.add_argument("--cases", nargs="*", choices=CASES)
    parser.add_argument("--rows", nargs="*", type=int, help="bytes in a head, as the tile tables count them")
    parser.add_argument("--binaries", action="store_true", help="build every kernel to the end, which shows spills")
    options = parser.parse_args()
    if launch.TRITON_VERSION < (3, 5):  # these link with ROCm's own `ld.lld`, and the assembly tells all that we ask
        amd = triton.backends.backends["amd"].compiler  # 3.3 loads its own copy of the class
        amd.make_hsaco = staticmethod(lambda *_: b"")
        amd.hash = lambda backend: str(backend.target)  # it asks the linker for its version
    with tempfile.TemporaryDirectory() as folder:
        compiler = Compiler(folder)
        launch.Variant.compile = lambda variant: compiler(variant)
        for arch in options.targets:
            triton.runtime.driver.set_active(Driver(arch))
            launch.target.cache_clear()
            configs._passes.cache_clear()
            forget_kernels()
            family = tables.TARGETS[arch][0]
            for head_bytes in options.rows or tables.TABLES[family]:
                classes = [name for *row, name in tables.CLASSES if row == [family, head_bytes]]
                cases = [*WORST_CASES, *classes, *OTHER_CASES * (head_bytes == 128)]
                for case in options.cases or dict.fromkeys(cases):
                    compiler.labels = {"target": arch, "row": head_bytes, "case": case}
                    # Hopper's kernels are the ones in which ptxas has been seen to go wrong.
                    suspect = arch == "sm90" and head_bytes <= 1024 and case != "float32_every_option"
                    compiler.binary = (
                        options.binaries or suspect or (head_bytes == 128 and case in ("listed", *OTHER_CASES))
                    )
                    CASES[case](head_bytes)
            compiler.labels, compiler.binary = {"target": arch, "row": None, "case": "others"}, True
            others()


if __name__ == "__main__":
    main()
