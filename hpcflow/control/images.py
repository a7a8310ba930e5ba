"""Pulling images before a run starts, since nodes often have no network."""

from __future__ import annotations

import os
import subprocess

from hpcflow.instance.layout import Layout
from hpcflow.launch.containers import ContainerRuntime, image_for
from hpcflow.launch.images import fetch_once
from hpcflow.site.model import Site
from hpcflow.util.errors import InputError
from hpcflow.views.console import say


def fetch_image(site: Site, name: str, layout: Layout, folder: str) -> None:
    """Pull an image here, if this host can."""

    def run(argv: list[str]) -> tuple[bool, str]:
        say(f"Pulling {image}")
        done = subprocess.run(argv, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)
        return not done.returncode, done.stderr.decode(errors="replace").strip()[-2000:]

    image = image_for(site.launch, name, os.environ)
    try:
        runtime = ContainerRuntime(site.launch, os.environ)
        runtime.require(os.environ)
    except InputError:
        return  # the first task that needs it will pull it
    if image and "$" not in image:
        fetch_once(runtime, image, layout, folder, run)
