"""Writes a package's files into its instance."""

from __future__ import annotations

import os

import msgspec

from hpcflow.errors import InputError, Problem
from hpcflow.flowir import copying
from hpcflow.flowir.loading.document import Layer
from hpcflow.flowir.loading.files import USER_VARIABLES, PackageFiles, is_package_content
from hpcflow.instance.files import write_whole


def place_files(files: PackageFiles, root: str) -> None:
    real_root = os.path.realpath(root)

    def wanted(entry: os.DirEntry[str]) -> bool:
        return entry.path != real_root and is_package_content(entry)

    for folder in ("input", "output", "stages"):
        copying.make_folder(f"{root}/{folder}")
    for target, (source, where, linked) in sorted(files.placements.items()):
        try:
            copying.make_folder(os.path.dirname(f"{root}/{target}"))
            # Writing into a linked folder would change the user's own files.
            if linked and target != "conf" and not any(files.within(target)):
                copying.link(source, f"{root}/{target}")
            elif os.path.realpath(source) != real_root:
                _unlink_parents(root, target)
                own = files.standalone and source == f"{files.source}/{target}" and not os.path.islink(source)
                copying.copy(source, f"{root}/{target}", wanted, files.source if own else "")
        except OSError as error:
            cause = f"{error.filename or source} could not be put in the instance: {error.strerror}."
            raise InputError(Problem(cause, "", where)) from None


def _unlink_parents(root: str, target: str) -> None:
    """Replace any link on the way to `target` by a copy of the folder that it leads to."""
    path = root
    for name in target.split("/")[:-1]:
        path = f"{path}/{name}"
        if os.path.islink(path):
            copying.copy(os.path.realpath(path), path)


def write_records(files: PackageFiles, user: Layer, flattened: object, root: str) -> None:
    """What the run was given, for its reader. JSON is also YAML, and is many times quicker to write."""
    copying.make_folder(f"{root}/conf")
    records = {
        "conf/flowir_instance.yaml": flattened,
        "conf/manifest.yaml": {
            _printable(target): f"{_printable(each.source)}:{'link' if each.linked else 'copy'}"
            for target, each in sorted(files.placements.items())
        },
    }
    for name, data in records.items():
        write_whole(f"{root}/{name}", [msgspec.json.format(msgspec.json.encode(data)), b"\n"])
    if (user.everywhere or user.stages) and USER_VARIABLES not in files.placements:
        import yaml

        values = {
            "global": {name: item.value for name, item in user.everywhere.items()},
            "stages": {
                n: {name: item.value for name, item in each.items()} for n, each in user.stages.items()
            },
        }
        write_whole(
            f"{root}/{USER_VARIABLES}", [yaml.safe_dump(values, encoding="utf-8", allow_unicode=True)]
        )


def _printable(path: str) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")
