"""Reads Hopper's machine code for compiler faults that give wrong results silently.

ptxas 12.8 can build a matrix instruction's descriptor from a uniform register that nothing has written, or that only
another branch writes. Triton 3.6 can let a loop's next step overwrite a register operand that is still being read.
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
_COPIES = ("UMOV", "MOV", "R2UR")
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


def _registers(opcode, operands):
    """Those that these operands may stand for."""
    text = " ".join(operands)
    firsts = re.findall(r"\b(U?R)(\d+)", text)
    spans = [8 if "[" in text else 2 if ".64" in opcode or "WIDE" in opcode else 1] * len(firsts)
    if opcode.startswith(("LDL", "STL")):  # a spill: the stack pointer, and then what is stored
        spans = [1, 4 if ".128" in opcode else 2 if ".64" in opcode else 1]
    if opcode.startswith("SYNCS"):  # an mbarrier's address, and a count or a 64-bit state
        spans = [2] * len(firsts)
    if axes := re.match(r"UTMALDG\.(\d)D", opcode):  # two addresses and the coordinates, then the descriptor's address
        spans[:2] = 2 + int(axes[1]), 2
    return [f"{kind}{int(first) + n}" for (kind, first), span in zip(firsts, spans) for n in range(span)]


def undefined_reads(listing):
    """The offending instructions of a `cuobjdump -sass` listing. It goes by the order of the text, not of branches.

    ptxas saves and restores pairs of which only half is set. So a copy is followed through other copies, and counts
    only if something else reads it, or if a uniform register holds it at a branch.
    """
    written, found, copies = set(), [], {}
    for address, opcode, text in _INSTRUCTION.findall(listing):
        operands = [operand.strip() for operand in text.split(",")]
        place = 0 if re.fullmatch(r"R\d+", operands[0]) else _destination(opcode, operands)
        destination = None if place is None else operands.pop(place)
        read = {
            f"UR{int(number) + offset}"
            for operand in operands
            for number in re.findall(r"UR(\d+)", operand)
            for offset in ((2, 3) if "gdesc" in operand else (0,))  # the second operand's descriptor is always read
        }
        carried = [copies[one] for one in _registers(opcode, operands) if one in copies]
        if opcode.startswith(_FEED_DESCRIPTORS) and not read <= written:
            carried.append(f"{address} {opcode} {text}".strip())
        copies.pop(destination, None)
        if carried and opcode in _COPIES:
            copies[destination] = carried[0]
        else:
            found += carried
        if opcode.startswith(("BRA", "BRX")):
            found += [copies.pop(one) for one in [*copies] if one.startswith("UR")]
        if destination is not None:
            written |= {*_registers(opcode, [destination])[: 1 + (".64" in opcode or "WIDE" in opcode)]}
    return list(dict.fromkeys(found + [fault for one, fault in copies.items() if one.startswith("UR")]))


def _successors(instructions):
    places = {address: place for place, (address, *_) in enumerate(instructions)}
    for place, (_, guard, opcode, operands) in enumerate(instructions):
        ends = opcode.startswith(("BRA", "BRX", "EXIT")) and not guard and not re.match(r"!?U?[PR]\d", operands[0])
        following = [] if ends or opcode.startswith("BRX") else [place + 1]
        if opcode.startswith("BRA"):
            following.append(places.get(int(operands[-1].split()[-1], 16)))
        yield [x for x in following if x is not None and x < len(instructions)]


def _upper_words(before, guard, opcode, operands):
    """The registers that hold a descriptor's upper word, which is a constant, after one more instruction."""
    if (place := _destination(opcode, operands)) is None:
        return before
    register, sources = int(operands[place][2:]), operands[place + 1 :]
    numbers = [int(x[2:]) for x in sources if re.fullmatch(r"UR\d+", x)]
    if ".64" in opcode or "WIDE" in opcode:
        written, upper = {register, register + 1}, {register + 1} if any(x + 1 in before for x in numbers) else set()
    else:
        moved = opcode.startswith(("UMOV", "UIADD3.X", "ULOP3", "USEL"))
        constant = any(re.fullmatch(r"-?0x[0-9a-f]{8}", x) for x in sources)
        is_upper = opcode.startswith("R2UR") or (moved and (constant or not before.isdisjoint(numbers)))
        written, upper = {register}, {register} if is_upper else set()
    return before - written | upper


def _instructions(listing):
    return [
        (int(address, 16), guard, opcode, [x.strip() for x in text.split(",")])
        for address, guard, opcode, text in re.findall(r"/\*([0-9a-f]{4,5})\*/\s+(@\S+ )?(\S+) ?(.*?);", listing)
    ]


def _written(opcode, operands):
    """The numbers of the ordinary registers that an instruction writes."""
    place = int(opcode.startswith(("SHFL", "LOP3")) and bool(re.fullmatch(r"P\w", operands[0])))
    if opcode.startswith("HGMMA") or not (first := re.fullmatch(r"R(\d+)", operands[place])):
        return set()
    wide = re.search(r"\.(64|128|WIDE)\b|^LDSM.*\.([24])$", opcode)
    count = {"128": 4, "4": 4}.get(wide[1] or wide[2], 2) if wide else 1
    return set(range(int(first[1]), int(first[1]) + count))


def overwritten_operands(listing):
    """The instructions that, on some path, write a register which a running product still reads."""
    instructions = _instructions(listing)
    successors, found = list(_successors(instructions)), set()
    for start, (_, _, opcode, operands) in enumerate(instructions):
        if not (opcode.startswith("HGMMA") and (first := re.match(r"R(\d+)", operands[1]))):
            continue
        read, seen = set(range(int(first[1]), int(first[1]) + 4)), set()
        pending = [(start, 0)]  # an instruction, and the groups of products that were closed before it
        while pending:
            if (state := pending.pop()) in seen:
                continue
            seen.add(state)
            (address, _, opcode, operands), closed = instructions[state[0]], state[1]
            if opcode.startswith("WARPGROUP.DEPBAR") and closed > int(operands[1], 16):
                continue
            if read & _written(opcode, operands):
                found.add(f"{address:x} {opcode} {', '.join(operands)}")
                continue
            closed += opcode.startswith("HGMMA") and operands[-1] == "gsb0"
            pending += [(following, min(closed, 8)) for following in successors[state[0]]]
    return sorted(found)


def stray_descriptors(listing):
    """The products whose descriptor is not built on every path to them."""
    instructions = _instructions(listing)
    successors, known = list(_successors(instructions)), {}
    for entry in range(len(instructions)):  # a partition is entered through a table
        pending = [] if entry in known else [(entry, frozenset())]
        while pending:
            place, arriving = pending.pop()
            if place not in known or not known[place] <= arriving:
                known[place] = known.get(place, arriving) & arriving
                after = _upper_words(known[place], *instructions[place][1:])
                pending += [(following, after) for following in successors[place]]
    found = []
    for place, (address, _, opcode, operands) in enumerate(instructions):
        if opcode.startswith("HGMMA"):
            first = int(re.search(r"gdesc\[UR(\d+)", ",".join(operands))[1])
            if not {first + 3, first + (1 if "gdesc" in operands[1] else 3)} <= known[place]:
                found.append(f"{address:x} {opcode} {', '.join(operands)}")
    return found
