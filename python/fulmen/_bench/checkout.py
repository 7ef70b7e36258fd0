"""The commit that results are recorded under."""

import re
import subprocess

# Recording and reporting results changes these, and no time depends on them.
NOT_CODE = ("bench/results", "docs", "*.md")


def _git(*arguments: str) -> str:
    """Empty without git, or outside a repository."""
    command = ["git", "--no-optional-locks", *arguments]
    try:
        done = subprocess.run(command, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return ""
    return done.stdout.decode(errors="replace").strip()


def commit() -> str:
    """That of the working directory if it is in a checkout of Fulmen, and otherwise empty."""
    if not re.search(r'^name = "fulmen"$', _git("show", "HEAD:pyproject.toml"), re.MULTILINE):
        return ""
    code = [":/", *(f":(top,exclude){path}" for path in NOT_CODE)]
    changed = _git("status", "--porcelain", "--untracked-files=no", "--", *code)
    return _git("rev-parse", "--short", "HEAD") + ("-dirty" if changed else "")
