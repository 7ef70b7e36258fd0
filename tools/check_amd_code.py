"""Checks the machine code of a build for AMD's GPUs, and prints what each target's holds.

usage: python tools/check_amd_code.py BUILD_FOLDER TARGET...

Every kernel that multiplies matrices has to use the target's matrix instructions, FP8 ones for
e4m3 where it has them. No kernel may spill vector registers or have more than a small stack.
"""

import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from check_nvidia_code import OF_E4M3

HAVE_FP8 = ("gfx942", "gfx950", "gfx1201")

# More than this is a copy of the kernel's arguments, or an array that was meant for registers.
MOST_STACK_BYTES = 256

# For each source file, the kernels that multiply. Those of fp32 have `ILi1E` in their names.
MULTIPLYING = {
    "attention/dense/dense_gpu.cu": "attend",
    "attention/sparse/pipelined_gpu.cu": "attend",
    "attention/sparse/sparse_gpu.cu": "attend",
    "gemm/gemm_gpu.cu": "multiply",
    "gemm/gpu/fp8_gpu.cu": "multiply",
    "gemm/matmul_gpu.cu": "multiply(?!.*tilingILi1E)",
    "indexer/indexer_gpu.cu": "score",
    "indexer/paged_gpu.cu": "score",
    "indexer/prefill_gpu.cu": "score",
    "tensor/product_gpu.cu": "multiply(?!ILi1E)",
    "train/attention_gpu.cu": "make_factors",
    "train/chunks.cu": "find_grad",
    "train/head_sum_gpu.cu": "sum_heads",
    "train/indexer_gpu.cu": "make_factors",
}
ONLY_FOR_WIDE_WAVES = ("attention/sparse/pipelined_gpu.cu",)


class Kernel(NamedTuple):
    source: str
    name: str
    code: str
    usage: dict[str, int]


def llvm(tool: str, *arguments: str | Path) -> str:
    return subprocess.check_output([f"{tool}-22", *arguments], text=True)


def kernels_in(folder: Path, target: str) -> Iterator[Kernel]:
    for path in sorted(folder.rglob("*.cu.o")):
        if ".hip_fatbin" not in llvm("llvm-objdump", "-h", path):
            continue
        with tempfile.TemporaryDirectory() as scratch:
            bundle, binary = Path(scratch, "bundle"), Path(scratch, "binary")
            llvm("llvm-objcopy", "-O", "binary", "-j", ".hip_fatbin", path, bundle)
            choice = ["--type=o", f"--targets=hipv4-amdgcn-amd-amdhsa--{target}"]
            files = [f"--input={bundle}", f"--output={binary}"]
            llvm("clang-offload-bundler", "--unbundle", *choice, *files)
            notes = llvm("llvm-readelf", "--notes", binary)
            listing = llvm("llvm-objdump", "-d", f"--mcpu={target}", binary)
        parts = re.split(r"^[0-9a-f]+ <(\w+)>:$", listing, flags=re.MULTILINE)
        code = dict(zip(parts[1::2], parts[2::2], strict=True))
        for entry in re.split(r"^  - ", notes, flags=re.MULTILINE):
            if name := re.search(r"\.symbol: +(\w+)\.kd", entry):
                usage = {key: int(n) for key, n in re.findall(r"\.(\w+): +(\d+)$", entry, re.M)}
                source = str(path.relative_to(folder).with_suffix(""))
                yield Kernel(source, name[1], code[name[1]], usage)


def faults_of(kernels: list[Kernel], target: str) -> Iterator[str]:
    wave, product = (64, "v_mfma") if target.startswith("gfx9") else (32, "v_wmma")
    tables = {product: MULTIPLYING} | ({"_fp8_fp8": OF_E4M3} if target in HAVE_FP8 else {})
    for wanted, table in tables.items():
        for source, pattern in table.items():
            chosen = [k for k in kernels if k.source == source and re.search(pattern, k.name)]
            if not chosen and (wave == 64 or source not in ONLY_FOR_WIDE_WAVES):
                yield f"{source} has no kernel named like {pattern}"
            yield from (f"{k.name} has no {wanted}" for k in chosen if wanted not in k.code)
    for kernel in kernels:
        if kernel.usage["wavefront_size"] != wave:
            yield f"{kernel.name} is not for waves of {wave}"
        if spilled := kernel.usage["vgpr_spill_count"]:
            yield f"{kernel.source}: {kernel.name} spills {spilled} registers"
        if (stack := kernel.usage["private_segment_fixed_size"]) > MOST_STACK_BYTES:
            yield f"{kernel.source}: {kernel.name} has a stack of {stack} bytes"


def main(build: str, *targets: str) -> int:
    failed = False
    for target in targets:
        kernels = list(kernels_in(Path(build, "src/CMakeFiles/fulmen_hip.dir"), target))
        kinds = r"v_mfma|v_wmma|_dpp|v_permlanex16|ds_swizzle|ds_bpermute|v_cvt_pk_[fb][pf]8"
        counts = Counter(kind for kernel in kernels for kind in re.findall(kinds, kernel.code))
        print(f"{target}: {len(kernels)} kernels;", dict(sorted(counts.items())))
        for fault in faults_of(kernels, target):
            print(f"{target}: {fault}", file=sys.stderr)
            failed = True
    return failed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
