"""Reads the values that the user gives with -a and --set."""

from __future__ import annotations

import os

from hpcflow.errors import InputError
from hpcflow.flowir.loading.document import Layer
from hpcflow.flowir.loading.findings import Located
from hpcflow.flowir.loading.flowir_reader import read_layer
from hpcflow.flowir.loading.shapes import Shapes
from hpcflow.graph.front_end import Request
from hpcflow.yaml_source import read_yaml


def read_user_variables(request: Request, shapes: Shapes) -> Layer:
    user = Layer()
    for name in request.variable_files:
        try:
            data = read_yaml(os.path.join(request.cwd, os.path.expanduser(name)), name, times_as_text=True)
        except InputError as error:
            shapes.findings.include(error)
            continue
        layer = read_layer(shapes, Located(data, f"{name}:1"), "a file of variables", shapes.scalars)
        user.everywhere |= layer.everywhere
        for stage, values in layer.stages.items():
            user.stages.setdefault(stage, {}).update(values)
    for name, value in request.settings.items():
        user.everywhere[name] = Located(value, "--set")
        for values in user.stages.values():
            values.pop(name, None)
    return user
