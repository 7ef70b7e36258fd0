"""The CSV files of results."""

import csv
import io
import re
from collections.abc import Iterable
from pathlib import Path

from fulmen._core.files import write_atomically

Row = dict[str, str]

COLUMNS = (
    "case",
    "us",
    "kernel",
    "shape",
    "error",
    "rate",
    "unit",
    "ceiling",
    "ceiling_rate",
    "fp32_rate",
    "pytorch_us",
    "peer",
    "peer_us",
    "hardware",
    "software",
    "commit",
    "date",
    "algorithm_gb_s",
    "bus_gb_s",
    "extra_mib",
    "pytorch_extra_mib",
    "peer_extra_mib",
    "peer_difference",
)


def read(path: Path) -> dict[str, Row]:
    """By case; empty if there is no such file yet."""
    lines = path.read_text().splitlines() if path.exists() else []
    rows = csv.DictReader(lines)
    if lines and "case" not in (rows.fieldnames or ()):
        raise ValueError(f"{path} is not a results file: it has no column named case")
    return {row["case"]: row for row in rows}


def _write(path: Path, rows: Iterable[Row]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, COLUMNS, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    write_atomically(path, text.getvalue().encode())


def record(path: Path, row: Row) -> None:
    """Replaces the row of that case, or adds it."""
    _write(path, (read(path) | {row["case"]: row}).values())


def drawn_family(case: str) -> str:
    """The family of a drawn case, with any forced back end; empty for a fixed case."""
    family, found = re.subn(r"\.seed\d+\.\d+", "", case)
    return family if found else ""


def drop_other_draws(path: Path, cases: list[str]) -> None:
    """Leaves just these rows of their family. An H100 and an H200 count as one machine."""
    family, hoppers = drawn_family(cases[0]), list(path.parent.glob("*h[12]00*.csv"))
    for file in hoppers if path in hoppers else [path]:
        rows = read(file)
        kept = [
            row
            for case, row in rows.items()
            if drawn_family(case) != family or (file == path and case in cases)
        ]
        if len(kept) < len(rows):
            _write(file, kept)
