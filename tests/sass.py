"""Finds uniform registers that Hopper code reads before anything has written them.

ptxas 12.8 can build a matrix instruction's descriptor from such a register, which gives wrong results silently.
"""

import os
import re
import subprocess
import tempfile
from pathlib import Path

import triton

_TOOLS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,5})\*/\s+(?:@\S+ )?(\S+) ?(.*?);")
_FEED_DESCRIPTORS = ("UIADD3", "HGMMA", "UMOV", "ULOP3", "ULEA")
_PREDICATE_FIRST = ("R2UR", "ULOP3", "ELECT")  # these may write a predicate, and then the register
_WRITE_NOTHING = ("UTMA", "UBLK")


def listing_of(kernel, instructions=True):
    """What cuobjdump says of a compiled kernel: the resources it uses, and its instructions."""
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
        command = [_TOOLS / "cuobjdump", "-res-usage", *["-sass"] * instructions, cubin]
        return subprocess.check_output(command, text=True, env=os.environ | {"NVDISASM_PATH": str(_TOOLS)})


def _destination(opcode, operands):
    place = int(opcode.startswith(_PREDICATE_FIRST) and bool(re.fullmatch(r"U?P\w+", operands[0])))
    is_uniform = place < len(operands) and re.fullmatch(r"UR\d+", operands[place])
    return place if is_uniform and not opcode.startswith(_WRITE_NOTHING) else None


def undefined_reads(listing):
    """The offending instructions of a `cuobjdump -sass` listing. It goes by the order of the text, not of branches."""
    written, found = set(), []
    for address, opcode, text in _INSTRUCTION.findall(listing):
        operands = [operand.strip() for operand in text.split(",")]
        place = _destination(opcode, operands)
        destination = None if place is None else int(operands.pop(place)[2:])
        read = {
            int(number) + offset
            for operand in operands
            for number in re.findall(r"UR(\d+)", operand)
            for offset in ((2, 3) if "gdesc" in operand else (0,))  # the second operand's descriptor is always read
        }
        if opcode.startswith(_FEED_DESCRIPTORS) and not read <= written:
            found.append(f"{address} {opcode} {text}".strip())
        if destination is not None:
            written |= {destination, destination + (".64" in opcode or "WIDE" in opcode)}
    return found
