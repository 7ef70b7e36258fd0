"""The CSV files of results."""

import csv
import io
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
)


def read(path: Path) -> dict[str, Row]:
    """By case; empty if there is no such file yet."""
    lines = path.read_text().splitlines() if path.exists() else []
    rows = csv.DictReader(lines)
    if lines and "case" not in (rows.fieldnames or ()):
        raise ValueError(f"{path} is not a results file: it has no column named case")
    return {row["case"]: row for row in rows}


def record(path: Path, row: Row) -> None:
    """Replaces the row of that case, or adds it."""
    text = io.StringIO()
    writer = csv.DictWriter(text, COLUMNS, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    writer.writerows((read(path) | {row["case"]: row}).values())
    write_atomically(path, text.getvalue().encode())
