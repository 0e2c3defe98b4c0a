"""Which commit of the Hub a file in a local folder came from, as far as the tools that download it tell."""

import re
from pathlib import Path

_COMMIT = re.compile(r"[0-9a-f]{40}")
_CLOCK_SECONDS = 1  # how far a file's time may lie after that of its note


def downloaded_commit(file: Path) -> str | None:
    """For a file in a snapshot of the Hub's cache, or one that `hf download --local-dir` has written."""
    for folder in file.parents:
        if folder.parent.name == "snapshots" and _COMMIT.fullmatch(folder.name):
            return folder.name
        note = folder / ".cache/huggingface/download" / f"{file.relative_to(folder)}.metadata"
        try:
            commit, _, download_time = note.read_text().split()
            is_unchanged = file.stat().st_mtime <= float(download_time) + _CLOCK_SECONDS
        except (OSError, ValueError):
            continue
        return commit if is_unchanged else None
    return None
