"""Checks that the portable kernels use the instructions that each NVIDIA target has for them.

usage: python tools/check_nvidia_code.py OBJECT_FILE...

A kernel of e4m3 multiplies by QMMA where the GPU has it, and by HMMA elsewhere. A pipelined one
copies by LDGSTS, which is cp.async. Most of these targets never ran, so only their code can tell.
"""

import re
import sys
from collections import Counter
from collections.abc import Iterator

from check_scoreboards import listing_of

HAVE_QMMA = ("sm_89", "sm_120", "sm_121")

# For each source file, the kernels in question, by their mangled names.
OF_E4M3 = {
    "gemm/gpu/fp8_gpu.cu": "multiply",
    "indexer/candidates_gpu.cu": "score.*fm_key_format0",
    "indexer/indexer_gpu.cu": "scoreILi4E",
    "indexer/paged_gpu.cu": "score.*fm_key_format0",
    "indexer/prefill_gpu.cu": "scoreILi4E",
}
PIPELINED = {
    "attention/sparse/pipelined_gpu.cu": "attend",
    "gemm/gpu/fp8_gpu.cu": "multiply",
    "indexer/prefill_gpu.cu": "scoreILi2E",
}


def kernels_in(path: str, pattern: str) -> Iterator[tuple[str, str, set[str]]]:
    """The target, the name, and which of the instructions it has."""
    parts = re.split(r"code for (sm_\d+)", listing_of(path))
    for target, listing in zip(parts[1::2], parts[2::2], strict=True):
        for code in listing.split("Function : ")[1:]:
            if re.search(pattern, name := code.split(maxsplit=1)[0]):
                yield target, name, set(re.findall(r"\b(QMMA|HMMA|LDGSTS)\b", code))


def main(*paths: str) -> int:
    faults, passed = [], Counter[str]()
    for table in (OF_E4M3, PIPELINED):
        for source, pattern in table.items():
            own = [path for path in paths if path.endswith(f"{source}.o")]
            kernels = [kernel for path in own for kernel in kernels_in(path, pattern)]
            if not kernels:
                faults.append(f"{source} has no kernel named like {pattern}")
            for target, name, found in kernels:
                product = "QMMA" if target in HAVE_QMMA else "HMMA"
                wanted = "LDGSTS" if table is PIPELINED else product
                if wanted in found:
                    passed[f"{target} {wanted}"] += 1
                else:
                    faults.append(f"{source}: {name} has no {wanted} on {target}")
    print(*faults, f"kernels with their instructions: {dict(sorted(passed.items()))}", sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
