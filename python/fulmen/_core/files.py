"""Writing a file all at once or not at all."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path


def _inherit_access(draft: Path, target: Path) -> None:
    owner = target.stat()
    with suppress(PermissionError):  # only root gives a file away
        os.chown(draft, owner.st_uid, -1)
    if draft.stat().st_gid != owner.st_gid:
        os.chown(draft, -1, owner.st_gid)  # or else its group's rights would go to another group
    shutil.copystat(target, draft)  # access lists too
    draft.touch()


def write_atomically(path: Path, content: bytes) -> None:
    """A file that exists keeps who may read and write it."""
    target = path.resolve()
    if target.exists() and not target.is_file():
        target.write_bytes(content)  # a device or a pipe, which is not ours to replace
        return
    # A folder rather than a temporary file, whose permissions would ignore the umask.
    with tempfile.TemporaryDirectory(prefix=".fulmen-", dir=target.parent) as folder:
        draft = Path(folder, target.name)
        draft.write_bytes(content)
        if target.exists():
            target.open("ab").close()  # refuses a file that is read-only
            _inherit_access(draft, target)
        draft.replace(target)
