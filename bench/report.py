"""Regenerate the docs' figures and the README's chart from bench/results.

In README.md or a page under docs/, a table goes between two markers, the first of which names a
results file. A summary has a line for each family, and results have one for each case named:

    <!-- summary h100 -->
    <!-- /summary -->

    <!-- results h100 indexer.prefill.s32k sparse.prefill.h128@gpu -->
    <!-- /results -->

`<!-- peers hopper -->` has a line for each drawn family on either Hopper card, as the chart does.
Those and summaries leave out the cases that were timed on a forced back end.
"""

import argparse
import csv
import html
import math
import re
import sys
import textwrap
from itertools import chain
from pathlib import Path
from statistics import geometric_mean, median

Row = dict[str, str]

ROOT = Path(__file__).resolve().parent.parent
CHART = "docs/speed.svg"
MARKED = re.compile(r"(<!-- (summary|results|peers) (\S+)([^>]*)-->\n).*?(<!-- /\2 -->)", re.DOTALL)
# Each family's page, and the first words of its cases' names.
FAMILIES = {
    "quant": ("quant.md", "quantize", "dequantize", "convert"),
    "topk": ("topk.md", "topk", "argsort"),
    "kv_cache": ("kv-cache.md", "kv", "append", "compress"),
    "tensor": ("tensors.md", "add", "softmax", "conv", "contract", "reduce"),
    "gemm": ("gemm.md", "gemm", "matmul"),
    "layer": ("layer.md", "layer"),
    "indexer": ("indexer.md", "indexer"),
    "attention": ("attention.md", "sparse", "attention", "step"),
    "moe": ("moe.md", "moe"),
    "train": ("training.md", "train"),
    "exchange": ("exchange.md", "exchange"),
}
FASTER, SLOWER = "#2f6bd0", "#d9531e"


def load(root: Path, machine: str) -> dict[str, Row]:
    path = root / f"bench/results/{machine}.csv"
    lines = path.read_text("utf-8").splitlines() if path.exists() else []
    return {row["case"]: row for row in csv.DictReader(lines)}


def family_of(case: str) -> str:
    for family, (_, *words) in FAMILIES.items():
        if case.partition(".")[0] in words:
            return family
    raise ValueError(f"{case} is of no family: add its first word to FAMILIES")


def fixed_cases(results: dict[str, Row]) -> list[Row]:
    return [row for case, row in results.items() if "@" not in case and ".seed" not in case]


def drawn_families(root: Path) -> dict[str, list[Row]]:
    """The rows that have a peer's time."""
    families: dict[str, list[Row]] = {}
    for path in sorted(root.glob("bench/results/*h[12]00*.csv")):
        for case, row in load(root, path.stem).items():
            if ".seed" in case and "@" not in case and row["peer_us"]:
                families.setdefault(case.partition(".seed")[0], []).append(row)
    return families


def by_family(rows: list[Row]) -> dict[str, list[Row]]:
    families = {name: [r for r in rows if family_of(r["case"]) == name] for name in FAMILIES}
    return {name: members for name, members in families.items() if members}


def speedups(rows: list[Row], other: str = "pytorch_us") -> dict[str, float]:
    """Of the cases that have that other time."""
    return {r["case"]: float(r[other]) / float(r["us"]) for r in rows if r[other]}


def ceiling_share(row: Row) -> tuple[float, str]:
    """Where a CPU only emulates bf16, its fp32 matmul is the higher bar."""
    ceilings = [(row["ceiling_rate"], row["ceiling"]), (row["fp32_rate"], "fp32 matmul")]
    rate, name = max((float(rate), name) for rate, name in ceilings if rate)
    return float(row["rate"]) / rate, name


def origin(rows: list[Row]) -> str:
    rows = sorted(rows, key=lambda row: row["date"])

    def distinct(column: str) -> list[str]:
        return list(dict.fromkeys(row[column] for row in rows if row[column]))

    commits, dates = distinct("commit"), distinct("date")
    parts = [
        " and ".join(distinct("hardware")),
        f"commit{'s' * (len(commits) > 1)} {', '.join(commits) or 'unknown'}",
        " to ".join(dict.fromkeys(dates[:1] + dates[-1:])),
    ]
    return "; ".join(filter(None, parts))


def table(lines: list[Row], rows: list[Row]) -> str:
    """Without its empty columns, and followed by where `rows` were measured."""
    if not lines:
        return "Not recorded yet.\n"
    titles = [title for title in lines[0] if any(line[title] for line in lines)]
    grid = [titles, ["---"] * len(titles), *([line[title] for title in titles] for line in lines)]
    text = "".join(f"| {' | '.join(cells)} |\n" for cells in grid)
    return f"{text}\n{textwrap.fill(f'{origin(rows)}.', 100, break_on_hyphens=False)}\n"


def case_line(row: Row) -> Row:
    def against(other: str) -> str:
        return row[other] and f"{float(row[other]) / float(row['us']):.2f}x"

    us = float(row["us"])
    return {
        "Case": f"`{row['case']}`",
        "Shape": row["shape"],
        "µs": f"{us:,.0f}" if us >= 100 else row["us"],
        "Rate": f"{row['rate']} {row['unit']}".strip(),
        "Bus GB/s": row["bus_gb_s"],
        "Share of ceiling": row["ceiling"] and "{:.0%} of {}".format(*ceiling_share(row)),
        "Against PyTorch": against("pytorch_us"),
        "Against peer": row["peer_us"] and f"{against('peer_us')} {row['peer']}",
        "Extra MiB": row["extra_mib"],
        "PyTorch's extra MiB": row["pytorch_extra_mib"],
    }


def family_line(family: str, rows: list[Row]) -> Row:
    ratios = speedups(rows)
    worst = min(ratios, key=ratios.__getitem__, default="")
    shares = [ceiling_share(row)[0] for row in rows if row["ceiling"]]
    return {
        "Family": f"[{family}]({FAMILIES[family][0]})",
        "Cases": f"{len(rows)}" if len(ratios) == len(rows) else f"{len(ratios)} of {len(rows)}",
        "Against PyTorch": worst and f"{geometric_mean(ratios.values()):.2f}x",
        "Slower": worst and f"{sum(ratio < 1 for ratio in ratios.values())}",
        "Worst": worst and f"{ratios[worst]:.2f}x, `{worst}`",
        "Median share of ceiling": f"{median(shares):.0%}" if shares else "",
    }


def peer_line(family: str, rows: list[Row]) -> Row:
    ratios = speedups(rows, "peer_us")
    worst = min(rows, key=lambda row: ratios[row["case"]])
    return {
        "Family": f"`{family}`",
        "Peer": worst["peer"],
        "Mean": f"{geometric_mean(ratios.values()):.2f}x",
        "Slower": f"{sum(ratio < 1 for ratio in ratios.values())} of {len(rows)}",
        "Worst": f"{ratios[worst['case']]:.2f}x, {worst['shape']}",
    }


def fill_tables(root: Path, page: str) -> str:
    def fill(marked: re.Match[str]) -> str:
        opening, kind, machine, names, closing = marked.groups()
        results = load(root, machine)
        if kind == "summary":
            rows = fixed_cases(results)
            lines = [family_line(*family) for family in by_family(rows).items()]
        elif kind == "peers":
            families = drawn_families(root)
            rows = list(chain(*families.values()))
            lines = [peer_line(*family) for family in families.items()]
        elif missing := [name for name in names.split() if name not in results]:
            raise ValueError(f"{machine}.csv has no row for {', '.join(missing)}")
        else:
            rows = [results[name] for name in names.split()]
            lines = [case_line(row) for row in rows]
        return f"{opening}{table(lines, rows)}{closing}"

    return MARKED.sub(fill, page)


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{attributes}>{html.escape(text)}</text>'


def chart(drawn: dict[str, list[Row]]) -> str:
    """A line for each family, with a dot for every case: its speed, where the peer's is 1."""
    rows = list(chain(*drawn.values()))
    families = {name.removeprefix("serve."): speedups(r, "peer_us") for name, r in drawn.items()}
    octaves = [math.log2(ratio) for ratio in speedups(rows, "peer_us").values()]
    least, most = math.floor(min(*octaves, -1)), math.ceil(max(*octaves, 1))
    width, left, span, top, pitch = 860, 130, 500, 84, 30
    bottom = top + pitch * len(families)
    caption = textwrap.wrap(origin(rows), 140, break_on_hyphens=False)
    height = bottom + 36 + 16 * len(caption)
    bold, centred, right = ' font-weight="bold"', ' text-anchor="middle"', ' text-anchor="end"'
    columns = {"Mean": 700, "Worst": 760, "Slower": 840}

    def x_of(ratio: float) -> float:
        return left + span * (math.log2(ratio) - least) / (most - least)

    heading = "Speed against vLLM's and SGLang's kernels, in the same run"
    shapes = [
        f'<rect width="{width}" height="{height}" fill="#fff"/>',
        _text(16, 28, heading, f' font-size="15"{bold}'),
        _text(16, 48, "A dot is a case, orange if it is slower. A bar is the geometric mean."),
        *(_text(x, top - 8, title, right + bold) for title, x in columns.items()),
        *(
            _text(16, bottom + 42 + 16 * number, line, ' font-size="10" fill="#666"')
            for number, line in enumerate(caption)
        ),
    ]
    for octave in range(least, most + 1):
        x, label = x_of(2**octave), f"{2**octave}x" if octave >= 0 else f"1/{2**-octave}"
        shapes += [
            f'<path d="M{x:.0f} {top}V{bottom}" stroke="{"#ddd" if octave else "#222"}"/>',
            _text(x, bottom + 16, label, centred),
        ]
    for number, (family, ratios) in enumerate(families.items()):
        y = top + pitch * number + pitch // 2
        shapes.append(_text(left - 14, y + 4, family, right))
        # Staggered, so that close cases do not hide each other.
        for rank, case in enumerate(sorted(ratios, key=ratios.__getitem__)):
            ratio = ratios[case]
            shapes.append(
                f'<circle cx="{x_of(ratio):.0f}" cy="{y + 5 * (rank % 3 - 1)}" r="3" '
                f'fill="{SLOWER if ratio < 1 else FASTER}"/>'
            )
        mean, slower = geometric_mean(ratios.values()), sum(r < 1 for r in ratios.values())
        figures = [f"{mean:.2f}x", f"{min(ratios.values()):.2f}x", f"{slower} of {len(ratios)}"]
        shapes += [
            f'<path d="M{x_of(mean):.0f} {y - 11}v22" stroke="#111" stroke-width="3"/>',
            *(_text(x, y + 4, f, right) for x, f in zip(columns.values(), figures, strict=True)),
        ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="12" fill="#222">\n' + "\n".join(shapes) + "\n</svg>\n"
    )


def generate(root: Path) -> dict[Path, str]:
    """What each generated file should hold."""
    pages = [*root.glob("README.md"), *sorted(root.glob("docs/*.md"))]
    files = {page: fill_tables(root, page.read_text("utf-8")) for page in pages}
    if drawn := drawn_families(root):
        files[root / CHART] = chart(drawn)
    return files


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--check", action="store_true", help="write nothing; fail if one is stale")
    parser.add_argument("--root", type=Path, default=ROOT, help="the checkout")
    options = parser.parse_args()
    status = 0
    for path, text in generate(options.root).items():
        if path.exists() and path.read_text("utf-8") == text:
            continue
        if options.check:
            print(f"{path} is stale: run python bench/report.py")
            status = 1
        else:
            path.write_text(text, "utf-8")
            print(f"wrote {path}")
    return status


if __name__ == "__main__":
    sys.exit(main())
