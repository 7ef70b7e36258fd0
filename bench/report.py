"""Regenerate the docs' tables and the README's chart from bench/results.

In README.md or a page under docs/, a table goes between two markers, the first of which names a
results file and any case prefixes:

    <!-- results h100 indexer.prefill indexer.scores -->
    <!-- /results -->

Cases timed on a forced back end appear only under a prefix that ends like them: `sparse@gpu`.
"""

import argparse
import csv
import html
import re
import sys
from pathlib import Path

Row = dict[str, str]

ROOT = Path(__file__).resolve().parent.parent
RECORDED_PEERS = ROOT / "python/fulmen/_bench/h100_peers.csv"
CHART = "docs/speed.svg"
TABLE = re.compile(r"(<!-- results (\S+)([^>]*)-->\n).*?(<!-- /results -->)", re.DOTALL)


def read(path: Path) -> list[Row]:
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def load(root: Path, machine: str) -> list[Row]:
    """A peer that was not timed in the same run takes its recorded H100 time."""
    peers = {row["case"]: row for row in read(RECORDED_PEERS)} if machine == "h100" else {}
    rows = read(root / f"bench/results/{machine}.csv")
    for row in rows:
        peer = peers.get(row["case"].partition("@")[0])
        if peer and not row["peer_us"]:
            row.update(peer=f"{peer['peer']} (recorded)", peer_us=peer["peer_us"])
    return rows


def matches(case: str, prefix: str) -> bool:
    name, _, backend = case.partition("@")
    start, _, wanted_backend = prefix.partition("@")
    return name.startswith(start) and backend == wanted_backend


def microseconds(text: str) -> str:
    return f"{float(text):,.0f}" if float(text) >= 100 else text


def cells(row: Row) -> Row:
    def share(ceiling: str) -> str:
        return row[ceiling] and f"{float(row['rate']) / float(row[ceiling]):.0%}"

    def against(other: str) -> str:
        ratio = row[other] and f"{float(row[other]) / float(row['us']):.2f}x"
        return ratio and f"{ratio} ({microseconds(row[other])} µs)"

    return {
        "Case": f"`{row['case']}`",
        "Shape": row["shape"],
        "Time (µs)": microseconds(row["us"]),
        "Rate": f"{row['rate']} {row['unit']}".strip(),
        "Algorithm GB/s": row.get("algorithm_gb_s", ""),
        "Bus GB/s": row.get("bus_gb_s", ""),
        "Share of ceiling": row["ceiling"] and f"{share('ceiling_rate')} of {row['ceiling']}",
        "Share of fp32 matmul": share("fp32_rate"),
        "Against PyTorch": against("pytorch_us"),
        "Against peer": against("peer_us"),
        "Peer": row["peer"],
        "Extra MiB": row.get("extra_mib", ""),
        "PyTorch's extra MiB": row.get("pytorch_extra_mib", ""),
        "Peer's extra MiB": row.get("peer_extra_mib", ""),
        "Error": row["error"],
    }


def table(rows: list[Row]) -> str:
    if not rows:
        return "Not recorded yet.\n"
    body = [cells(row) for row in rows]
    titles = [title for title in body[0] if any(line[title] for line in body)]
    grid = [titles, ["---"] * len(titles), *([line[title] for title in titles] for line in body)]
    origins = dict.fromkeys(f"{row['hardware']}; {row['software']}" for row in rows)
    lines = "".join(f"| {' | '.join(line)} |\n" for line in grid)
    return f"{lines}\nMeasured on: {' and '.join(origins)}.\n"


def fill_tables(root: Path, page: str) -> str:
    def fill(marked: re.Match[str]) -> str:
        prefixes = marked[3].split() or [""]
        rows = [r for p in prefixes for r in load(root, marked[2]) if matches(r["case"], p)]
        return marked[1] + table(rows) + marked[4]

    return TABLE.sub(fill, page)


def chart(rows: list[Row]) -> str:
    """A bar for each case: its speed, where the peer's is 1."""
    width, left, top, pitch, span = 860, 200, 56, 24, 280
    ratios = [float(row["peer_us"]) / float(row["us"]) for row in rows]
    unit = span / max(1, *ratios)
    bottom = top + pitch * len(rows)
    title = f"Speed relative to the fastest measured peer, on {rows[0]['hardware']}"
    shapes = [
        f'<rect width="{width}" height="{bottom + 32}" fill="#fff"/>',
        f'<text x="16" y="30" font-size="15" font-weight="bold">{html.escape(title)}</text>',
    ]
    for number, (row, ratio) in enumerate(zip(rows, ratios, strict=True)):
        y = top + pitch * number
        shapes += [
            f'<text x="{left - 8}" y="{y + 13}" text-anchor="end">{row["case"]}</text>',
            f'<rect x="{left}" y="{y}" width="{ratio * unit:.1f}" height="17" fill="#3b6fd4"/>',
            f'<text x="{left + span + 12}" y="{y + 13}" font-weight="bold">{ratio:.2f}x</text>',
            f'<text x="{left + span + 62}" y="{y + 13}">{html.escape(row["peer"])}</text>',
        ]
    x = f"{left + unit:.1f}"
    shapes += [
        f'<path d="M{x} {top - 6}V{bottom}" stroke="#222" stroke-dasharray="4 3"/>',
        f'<text x="{x}" y="{bottom + 16}" text-anchor="middle">peer = 1x</text>',
    ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 32}" '
        'font-family="sans-serif" font-size="12" fill="#222">\n' + "\n".join(shapes) + "\n</svg>\n"
    )


def generate(root: Path) -> dict[Path, str]:
    """What each generated file should hold."""
    pages = [*root.glob("README.md"), *sorted(root.glob("docs/*.md"))]
    files = {page: fill_tables(root, page.read_text("utf-8")) for page in pages}
    charted = {row["case"] for row in read(RECORDED_PEERS)}
    if rows := [row for row in load(root, "h100") if row["case"] in charted]:
        files[root / CHART] = chart(rows)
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
