"""User-supplied file paths."""

import os
from pathlib import Path

FilePath = str | os.PathLike[str]


def expand_user_path(path: FilePath) -> Path:
    """Expand a leading `~` in `path`. Unlike `Path.expanduser`, keep an unknown `~name` as is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
