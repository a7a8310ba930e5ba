"""Fetching an image once for a run, however many tasks on however many nodes want it."""

from __future__ import annotations

import contextlib
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from hashlib import blake2b

from hpcflow.instance.layout import Layout
from hpcflow.launch.containers import USE_THE_HOST, ContainerRuntime
from hpcflow.launch.paths import located
from hpcflow.launch.templates import fill
from hpcflow.util.errors import InputError, Problem

BEAT = 2.0  # between the signs of life of the process that pulls
SILENCE = 90.0  # after which another takes over
Run = Callable[[list[str]], tuple[bool, str]]  # whether a command succeeded, and what it printed
_HAS_SOURCE = re.compile(r"[\w-]+://|(docker|oci)-(archive|daemon):|oci:")
_present: set[str] = set()


def local_file(image: str, folder: str) -> str:
    """The path of an image that is a file or a folder, or else nothing."""
    if _HAS_SOURCE.match(image):
        return ""
    if not (image.startswith(("/", ".", "~", "$")) or image.endswith((".sif", ".simg", ".sqsh", ".img"))):
        return ""
    if os.path.exists(path := located(image, folder)):
        return path
    raise InputError(Problem(f"there is no image {path}.", "Check the path, which every node must see."))


def fetched(runtime: ContainerRuntime, image: str, layout: Layout, folder: str, run: Run) -> str:
    """What the runtime is to be given for an image."""
    if path := local_file(image, folder):
        return path
    if runtime.is_template and not runtime.launch.pull:
        return image
    target = f"{layout.private}/images/{blake2b(image.encode(), digest_size=8).hexdigest()}.sif"

    def pull() -> None:
        partial = f"{target}-{os.urandom(4).hex()}"
        source = image if _HAS_SOURCE.match(image) else f"docker://{image}"
        argv = [runtime.program, "pull", partial, source]
        succeeded, printed = run(
            fill(runtime.launch.pull, {"image": image}, "launch.pull") if runtime.is_template else argv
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


def make_once(target: str, make: Callable[[], None], silence: float = SILENCE) -> None:
    """Have one process make a file while the others wait. Claims are numbered, and exclusive."""
    folder, name = os.path.split(target)
    os.makedirs(folder, exist_ok=True)
    seen, seen_at, pause = None, time.monotonic(), 0.05
    while name not in (names := os.listdir(folder)):
        claims = sum(other.startswith(f"{name}.claim") for other in names)
        signs = _signs_of_life(f"{target}.claim{claims}") if claims else b"ended"
        if (claims, signs) != seen:
            seen, seen_at = (claims, signs), time.monotonic()
        if signs.endswith(b"ended") or time.monotonic() - seen_at > silence:
            with _claimed(f"{target}.claim{claims + 1}") as won:
                if won and name not in os.listdir(folder):
                    make()
        else:
            time.sleep(pause)
            pause = min(2 * pause, 5)


def _signs_of_life(claim: str) -> bytes:
    with contextlib.suppress(FileNotFoundError), open(claim, "rb") as file:
        return file.read()
    return b""


@contextlib.contextmanager
def _claimed(claim: str) -> Iterator[bool]:
    def append(text: bytes) -> None:
        with open(claim, "ab") as file:
            file.write(text)

    def beat() -> None:
        while not done.wait(BEAT):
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
