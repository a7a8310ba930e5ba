"""A component's resourceRequest and resourceManager, as the resources of its tasks."""

from __future__ import annotations

import math

from hpcflow.flowir.loading.settings import Settings
from hpcflow.graph.resources import Resources

_IMAGE_FIELDS = {
    "kubernetes": ("kubernetes.image", "docker.image"),
    "docker": ("docker.image", "kubernetes.image"),
    "lsf": ("lsf.dockerImage",),
}


def resources_of(settings: Settings, replicas: int) -> Resources:
    def request(name: str) -> int:
        return settings.largest(f"resourceRequest.{name}", replicas) or 0

    if not any(name.startswith("resource") for name in settings.draft.fields):
        return Resources()
    ranks, per_node = request("numberProcesses") or 1, request("ranksPerNode")
    return Resources(
        image=_image(settings),
        cpus=math.ceil(request("numberThreads") / (request("threadsPerCore") or 1)) or 1,
        memory=request("memory"),
        gpus=request("gpus"),
        time=60 * (settings.largest("resourceManager.config.walltime", replicas) or 0),
        ranks=ranks,
        nodes=math.ceil(ranks / per_node) if per_node and ranks > 1 else 0,
    )


def _image(settings: Settings) -> str:
    """Packages name registry images for their other platforms too, so the backend chooses among those."""
    ignored = settings.scope.scopes.findings.ignored
    backend = settings.get("resourceManager.config.backend", "local")
    if backend != "local":
        ignored["resourceManager.config.backend"] = None
    images: dict[str, str] = {
        key: image
        for keys in _IMAGE_FIELDS.values()
        for key in keys
        if (image := settings.get(f"resourceManager.{key}"))
    }
    chosen = [images[key] for key in _IMAGE_FIELDS.get(backend, ()) if key in images]
    chosen += (image for image in images.values() if image.startswith("/") or image.endswith(".sif"))
    if not chosen:
        for key in images:
            ignored[f"resourceManager.{key} (for a component whose backend is {backend})"] = None
    return next(iter(chosen), "")
