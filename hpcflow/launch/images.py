"""Fetching an image once for a run, however many tasks on however many nodes want it."""

from __future__ import annotations

import contextlib
import os
import re
import threading
import time
from collections.abc import Callable, Iterator

from hpcflow.instance.layout import Layout
from hpcflow.instance.timing import PULL_HEARTBEAT, PULL_LEASE
from hpcflow.launch.containers import USE_THE_HOST, ContainerRuntime
from hpcflow.launch.expansion import expand_command, expand_path
from hpcflow.launch.software import RunSetup
from hpcflow.util.digest import digest
from hpcflow.util.errors import InputError, Problem

_HAS_SOURCE = re.compile(r"[\w-]+://|(docker|oci)-(archive|daemon):|oci:")
_present: set[str] = set()


def local_file(image: str, folder: str) -> str:
    """The path of an image that is a file or a folder, or else nothing."""
    if _HAS_SOURCE.match(image):
        return ""
    if not (image.startswith(("/", ".", "~", "$")) or image.endswith((".sif", ".simg", ".sqsh", ".img"))):
        return ""
    if os.path.exists(path := expand_path(image, folder)):
        return path
    raise InputError(Problem(f"there is no image {path}.", "Check the path, which every node must see."))


def fetch_once(runtime: ContainerRuntime, image: str, layout: Layout, folder: str, run: RunSetup) -> str:
    """Pull an image into the instance unless it is there or local, and return what to give the runtime."""
    if path := local_file(image, folder):
        return path
    if runtime.is_template and not runtime.launch.pull:
        return image
    target = f"{layout.private}/images/{digest(image.encode(), 8)}.sif"

    def pull() -> None:
        partial = f"{target}-{os.urandom(4).hex()}"
        source = image if _HAS_SOURCE.match(image) else f"docker://{image}"
        argv = [runtime.program, "pull", partial, source]
        succeeded, printed = run(
            expand_command(runtime.launch.pull, {"image": image}, "launch.pull")
            if runtime.is_template
            else argv
        )
        if not succeeded:
            fix = (
                "Fetch it where there is a network, and name the file under the site's `launch.images`.\n"
                f"  {USE_THE_HOST}"
            )
            raise InputError(Problem(f"the image {image} could not be pulled.\n{printed}", fix))
        open(partial, "ab").close()  # a template's runtime keeps the image itself
        os.replace(partial, target)

    if target not in _present:
        make_once(target, pull)
        _present.add(target)
    return image if runtime.is_template else target


def make_once(target: str, make: Callable[[], None], silence: float = PULL_LEASE) -> None:
    """Have one process make a file while the others wait.

    The maker creates a numbered claim file, and appends heartbeats to it. If those stop for `silence`
    seconds, or it ends without the file, another takes the next number.
    """
    folder, name = os.path.split(target)
    os.makedirs(folder, exist_ok=True)
    seen, seen_at, pause = None, time.monotonic(), 0.05
    while name not in (names := os.listdir(folder)):
        claims = sum(other.startswith(f"{name}.claim") for other in names)
        signs = _heartbeats(f"{target}.claim{claims}") if claims else b"ended"
        if (claims, signs) != seen:
            seen, seen_at = (claims, signs), time.monotonic()
        if signs.endswith(b"ended") or time.monotonic() - seen_at > silence:
            with _claimed(f"{target}.claim{claims + 1}") as won:
                if won and name not in os.listdir(folder):
                    make()
        else:
            time.sleep(pause)
            pause = min(2 * pause, 5)


def _heartbeats(claim: str) -> bytes:
    with contextlib.suppress(FileNotFoundError), open(claim, "rb") as file:
        return file.read()
    return b""


@contextlib.contextmanager
def _claimed(claim: str) -> Iterator[bool]:
    def append(text: bytes) -> None:
        with open(claim, "ab") as file:
            file.write(text)

    def beat() -> None:
        while not done.wait(PULL_HEARTBEAT):
            append(b".")

    try:
        open(claim, "xb").close()
    except FileExistsError:
        yield False
        return
    done, thread = threading.Event(), threading.Thread(target=beat)
    thread.start()
    try:
        yield True
    finally:
        done.set()
        thread.join()
        append(b"ended")
