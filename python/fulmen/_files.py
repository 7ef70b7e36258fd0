"""Writing a file all at once or not at all."""

import tempfile
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    target = path.resolve()
    # A folder rather than a temporary file, whose permissions would ignore the umask.
    with tempfile.TemporaryDirectory(prefix=".fulmen-", dir=target.parent) as folder:
        draft = Path(folder, target.name)
        draft.write_bytes(content)
        draft.replace(target)
