"""Unpacking for `:extract`. The checks are ours because Debian 12's Python has no `tarfile.data_filter`."""

from __future__ import annotations

import os
import tarfile

from hpcflow.util.errors import HpcflowError


def extract(archive: str, folder: str) -> None:
    folder = os.path.realpath(folder)
    try:
        with tarfile.open(archive) as tar:
            tar.extraction_filter = lambda member, _: member
            for member in tar:
                # Checked one by one, since a path may pass through a link that an earlier member made.
                if not _stays_inside(member, folder):
                    raise HpcflowError(
                        f"{archive} may not be unpacked: {member.name!r} is a special file, "
                        "or leads out of the task's folder."
                    )
                member.mode = member.mode & 0o755 | (0o700 if member.isdir() else 0o600)
                member.uid, member.gid = os.geteuid(), os.getegid()
                tar.extract(member, folder, numeric_owner=True)
    except (tarfile.TarError, EOFError, KeyError) as error:
        raise HpcflowError(f"{archive} is not a whole tar archive.\n{error}") from None


def _stays_inside(member: tarfile.TarInfo, folder: str) -> bool:
    paths = [member.name]
    if member.issym():
        paths.append(os.path.join(os.path.dirname(member.name), member.linkname))
    elif member.islnk():
        paths.append(member.linkname)
    elif not (member.isfile() or member.isdir()):
        return False
    return ".." not in member.name.split("/") and all(
        f"{os.path.realpath(os.path.join(folder, path))}/".startswith(f"{folder}/") for path in paths
    )
