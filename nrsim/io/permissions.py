"""File permissions that keep derived microdata as restricted as the source file."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from nrsim.io.paths import expand_user_path

_GROUP_BITS = 0o070
_OTHER_BITS = 0o007
_GROUP_AND_OTHER_READ = 0o044
_GROUP_AND_OTHER_EXECUTE = 0o011


@dataclass(frozen=True)
class ReadPermissions:
    """The users who may read a file. The default is the owner only.

    Attributes:
        world_readable: Whether every user may read it.
        group_id: The one group that may read it besides the owner, if any.
    """

    world_readable: bool = False
    group_id: int | None = None

    @classmethod
    def from_source(cls, source: object) -> Self:
        """Return the effective permissions of `source`, including its parent directories.

        The result is owner-only if `source` is not a path (a DataFrame, for example), cannot be
        inspected, has an access control list, or requires membership of several groups.
        """
        if not isinstance(source, str | os.PathLike):
            return cls()
        source_path = Path(os.path.realpath(expand_user_path(source)))
        descendants = list(source_path.rglob("*")) if source_path.is_dir() else []
        required_groups = set()
        try:
            for path in (source_path, *descendants, *source_path.parents):
                status = path.stat()
                required_bits = _GROUP_AND_OTHER_EXECUTE if path.is_dir() else _GROUP_AND_OTHER_READ
                if _has_acl(path) or not status.st_mode & required_bits & _GROUP_BITS:
                    return cls()
                if status.st_mode & required_bits != required_bits:
                    required_groups.add(status.st_gid)
        except OSError:
            return cls()
        if len(required_groups) == 1:
            return cls(group_id=required_groups.pop())
        return cls(world_readable=not required_groups)

    def __and__(self, other: ReadPermissions) -> ReadPermissions:
        """Return permissions that admit only users whom both operands admit."""
        if self.world_readable:
            return other
        if other.world_readable or other == self:
            return self
        return OWNER_ONLY

    def create_file(self, path: Path) -> None:
        """Create an empty file at `path` with these permissions. It must not exist yet."""
        if self.world_readable:
            mode = 0o644
        elif self.group_id is not None:
            mode = 0o640
        else:
            mode = 0o600
        path.touch(mode, exist_ok=False)
        if self._get_excess_mode_bits(path):
            # The file was assigned to another group. A member may already have it open, and chmod
            # would not revoke that descriptor.
            path.unlink()
            path.touch(0o600, exist_ok=False)

    def restrict_path(self, path: Path) -> None:
        """Remove access beyond these permissions from `path`, unless another user owns it."""
        with suppress(PermissionError):
            if excess_bits := self._get_excess_mode_bits(path):
                path.chmod(path.stat().st_mode & ~excess_bits)

    def _get_excess_mode_bits(self, path: Path) -> int:
        """Return the mode bits of `path` that grant more access than these permissions."""
        status = path.stat()
        if self.world_readable:
            return 0
        if status.st_gid == self.group_id and not _has_acl(path):
            return status.st_mode & _OTHER_BITS
        return status.st_mode & (_GROUP_BITS | _OTHER_BITS)


WORLD_READABLE = ReadPermissions(world_readable=True)
OWNER_ONLY = ReadPermissions()


def _has_acl(path: Path) -> bool:
    """Return whether `path` has a POSIX access control list, which makes its mode unreliable."""
    with suppress(OSError, AttributeError):
        return "system.posix_acl_access" in os.listxattr(path)
    return False
