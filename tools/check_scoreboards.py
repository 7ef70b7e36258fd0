"""Checks that no NVIDIA kernel reads a register while a load into it may still be in flight.

usage: python tools/check_scoreboards.py OBJECT_FILE...

The hardware does not stall for that; ptxas has to name a scoreboard to wait for. ptxas 13.0 can
leave the wait out around a loop's back edge, and the kernel is then wrong only now and then.
"""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import files
from pathlib import Path
from typing import NamedTuple

INSTRUCTION_BYTES = 16
NO_SCOREBOARD = 7
LISTED = re.compile(r"/\*[0-9a-f]{4,}\*/ +(.*?) *; .*\n +/\* 0x(\w{16}) \*/")
REGISTER = re.compile(r"\b(U?R)(\d+)(\.64)?")
PREDICATE = re.compile(r"U?P[0-6T]")
ONLY_READ = {"BAR", "BRA", "BRX", "FCHK", "R2P", "RET", "WARPSYNC"}
# A queue's results come in order, so a wait for one covers those before it.
QUEUES = {
    **dict.fromkeys(("ATOMS", "LDS", "LDSM", "MOVM", "SHFL", "STS", "SYNCS"), "shared"),
    **dict.fromkeys(("BREV", "F2F", "F2I", "FLO", "FRND", "I2F", "MUFU", "POPC"), "special"),
}

# For each instruction in flight, a mask of the scoreboards that cover it.
InFlight = dict[int, int]


class Instruction(NamedTuple):
    text: str
    guard: str
    opcode: str
    reads: set[str]
    writes: set[str]
    scoreboard: int
    waits: int
    target: int | None
    falls_through: bool


def registers(kind: str, first: str, count: int) -> set[str]:
    return {f"{kind}{int(first) + i}" for i in range(count)}


def words_written(name: str) -> int:
    if name.startswith("LDSM") and name.endswith((".2", ".4")):
        return int(name[-1])
    return 4 if ".128" in name else 2 if ".64" in name else 1


def decode(text: str, high_word: str) -> Instruction:
    guard, _, rest = text.partition(" ") if text.startswith("@") else ("", "", text)
    name, _, arguments = rest.strip().partition(" ")
    opcode = name.partition(".")[0]
    operands = [o for o in arguments.split(", ") if not PREDICATE.fullmatch(o)]
    if opcode.endswith("GMMA"):  # it has waits of its own
        operands = []
    writes = set()
    has_result = operands and opcode not in ONLY_READ and "SETP" not in opcode
    if has_result and (written := re.fullmatch(r"(U?R)(\d+)", operands[0])):
        writes, operands = registers(written[1], written[2], words_written(name)), operands[1:]
    named = REGISTER.findall(" ".join(operands))
    reads = set().union(*(registers(kind, n, 2 if wide else 1) for kind, n, wide in named))
    control = int(high_word, 16) >> 41
    waits = control >> 11 & 63
    if counted := re.match(r"DEPBAR\S* SB(\d)", rest):
        waits |= 1 << int(counted[1])
    jump = re.search(r"0x(\w+)$", arguments) if opcode in ("BRA", "CALL") else None
    target = int(jump[1], 16) // INSTRUCTION_BYTES if jump else None
    leaves = opcode in ("BRX", "EXIT", "RET") or (opcode == "BRA" and "," not in arguments)
    goes_on = bool(guard) or not leaves
    return Instruction(text, guard, opcode, reads, writes, control >> 5 & 7, waits, target, goes_on)


def exclude_each_other(a: Instruction, b: Instruction) -> bool:
    return a.guard != b.guard and a.guard.replace("!", "") == b.guard.replace("!", "")


def after_issue(code: list[Instruction], at: int, in_flight: InFlight) -> InFlight:
    own = code[at]
    if own.writes and not own.guard:
        in_flight = {i: mask for i, mask in in_flight.items() if not code[i].writes <= own.writes}
    if own.scoreboard == NO_SCOREBOARD:
        return in_flight
    bit, queue = 1 << own.scoreboard, QUEUES.get(own.opcode, own.opcode)
    return {
        i: mask | bit if QUEUES.get(code[i].opcode, code[i].opcode) == queue else mask
        for i, mask in in_flight.items()
    } | ({at: bit} if own.writes else {})


def early_reads(code: list[Instruction]) -> dict[int, int]:
    """From each load that is read too early, on any path, to an instruction that does so."""
    entering: dict[int, InFlight] = {0: {}}
    pending, found = [0], {}

    def reach(at: int, in_flight: InFlight) -> None:
        known = entering.get(at, {})
        joined = known | {i: mask & known.get(i, mask) for i, mask in in_flight.items()}
        if at < len(code) and entering.get(at) != joined:
            entering[at] = joined
            pending.append(at)

    while pending:
        at = pending.pop()
        own = code[at]
        in_flight = {i: mask for i, mask in entering[at].items() if not mask & own.waits}
        for i in in_flight:
            if code[i].writes & own.reads and not exclude_each_other(code[i], own):
                found[i] = at
        in_flight = after_issue(code, at, in_flight)
        if own.target is not None:
            reach(own.target, in_flight)
        if own.falls_through:
            reach(at + 1, {} if own.opcode == "CALL" else in_flight)
    return found


def installed(tool: str) -> Path:
    return next(Path(f.locate()) for f in files(f"nvidia-cuda-{tool}") or () if f.name == tool)


def listing_of(path: str) -> str:
    if b".nv_fatbin" not in Path(path).read_bytes():
        return ""
    environment = os.environ | {"NVDISASM_PATH": str(installed("nvdisasm").parent)}
    command: list[str | Path] = [installed("cuobjdump"), "-sass", path]
    return subprocess.check_output(command, env=environment, text=True)


def kernels_in(path: str) -> Iterator[tuple[str, list[Instruction]]]:
    for part in listing_of(path).split("Function : ")[1:]:
        yield part.split(maxsplit=1)[0], [decode(*listed) for listed in LISTED.findall(part)]


def check(path: str) -> tuple[int, list[str]]:
    kernels = list(kernels_in(path))
    return len(kernels), [
        f"{path}: {name}: `{code[read].text}` at {read * INSTRUCTION_BYTES:#x} does not wait for "
        f"`{code[load].text}` at {load * INSTRUCTION_BYTES:#x}"
        for name, code in kernels
        for load, read in early_reads(code).items()
    ]


def main(*paths: str) -> int:
    with ProcessPoolExecutor() as pool:
        results = list(pool.map(check, paths))
    kernels, faults = sum(count for count, _ in results), [f for _, own in results for f in own]
    print(*faults, f"{kernels} kernels, {len(faults)} early reads", sep="\n")
    return bool(faults) or not kernels


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
