"""Python objects as `Value`s.

Functions and classes travel by name where a worker can import them, and whole where it cannot: from a
notebook, from inside a function, or as a lambda.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

from msgspec import Raw, json

from hpcflow.graph.model import NULL
from hpcflow.graph.values import INLINE_LIMIT, Key, Value
from hpcflow.usercode.importing import is_importable

ATOMS = frozenset({int, float, bool, str, bytes, complex, type(None)})
_LISTS_BUFFERS = b"B"  # a pickle never starts with this


class Pending(NamedTuple):
    """Stands, at any depth of a packed object, for an output that may not exist yet.

    A front end's own promise can have a method `_sent_as_()`, which returns a Pending or any other
    object to be packed and fingerprinted in its place.
    """

    group: str
    output: str


class Unsendable(TypeError):
    """The object cannot be pickled."""


def same(obj: object) -> object:
    return obj


class _Packing:
    """What both picklers add to `pickle`."""

    needs: dict[Key, None]

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)  # isinstance() would make a promise wait
        if kind is Pending:
            self.needs[obj.group, obj.output] = None
            return Pending, tuple(obj)
        if kind is FunctionType or issubclass(kind, type):
            return NotImplemented if is_importable(obj) else self.whole(obj)
        if hasattr(kind, "_sent_as_"):
            return same, (obj._sent_as_(),)
        return NotImplemented

    def whole(self, definition: object) -> Any:
        raise pickle.PicklingError


class _Pickler(_Packing, pickle.Pickler):
    pass


def _cloud_pickler() -> type[_Pickler]:
    import cloudpickle  # type: ignore[import-untyped]

    return type(
        "CloudPickler", (_Packing, cloudpickle.Pickler), {"whole": cloudpickle.Pickler.reducer_override}
    )


def _dump(
    root: str, obj: object, pickler_class: type[_Pickler]
) -> tuple[memoryview, list[str], tuple[Key, ...]]:
    buffers: list[str] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        from hpcflow.usercode.buffers import LARGE, store_buffer

        if len(view := buffer.raw()) >= LARGE:
            buffers.append(store_buffer(root, view))
        return len(view) < LARGE

    file = io.BytesIO()
    pickler = pickler_class(file, 5, buffer_callback=stays_inside)
    pickler.needs = {}
    pickler.dump(obj)
    return file.getbuffer(), buffers, tuple(pickler.needs)


def pack(root: str, obj: object, listed: bool = False) -> Value:
    """A copy of `obj`, with large parts in the instance's blobs. Raises Unsendable.

    `Value.needs` has the key of each Pending in it. `listed` fills in `Value.json`.
    """
    if type(obj) in ATOMS and len(data := pickle.dumps(obj, 5)) <= INLINE_LIMIT:
        return Value(data, "", as_json(obj) if listed else NULL)
    try:
        try:
            stream, buffers, needs = _dump(root, obj, _Pickler)
        except (pickle.PicklingError, TypeError, AttributeError):
            stream, buffers, needs = _dump(root, obj, _cloud_pickler())
    except OSError:
        raise
    except Exception as error:
        raise Unsendable(str(error)) from None
    header = _LISTS_BUFFERS + " ".join(buffers).encode() + b"\n" if buffers else b""
    if len(header) + len(stream) > INLINE_LIMIT:
        from hpcflow.instance.blobs import store_blob

        return Value(blob=store_blob(root, [header, stream]), needs=needs)
    shown = as_json(obj) if listed and not buffers and not needs else NULL
    return Value(header + stream, "", shown, needs)


def _plain(obj: object) -> object:
    if hasattr(type(obj), "_sent_as_"):
        return obj._sent_as_()  # type: ignore[attr-defined]
    if hasattr(obj, "tolist"):
        return obj.tolist()
    if hasattr(obj, "__fspath__"):
        return obj.__fspath__()
    raise TypeError


def as_json(obj: object) -> Raw:
    """`obj` for a listing, or null if JSON cannot hold it in a small space."""
    try:
        text = _encode_json(obj)
    except (TypeError, ValueError, OverflowError, RecursionError):
        return NULL
    return Raw(text) if len(text) <= INLINE_LIMIT else NULL


_encode_json = json.Encoder(enc_hook=_plain).encode


class _Unpickler(pickle.Unpickler):
    resolve: Callable[[Key], object]

    def find_class(self, module: str, name: str) -> Any:
        if name == "Pending" and module == __name__:
            return lambda *key: self.resolve(key)
        return super().find_class(module, name)


def unpack(root: str, value: Value, resolve: Callable[[Key], object] | None = None) -> Any:
    """A new copy of the object, with `resolve(key)` in place of each Pending. Call `open_code` first."""
    data = value.data
    if not (value.blob or value.needs or data[:1] == _LISTS_BUFFERS):
        return pickle.loads(data)
    from hpcflow.instance.blobs import blob_path
    from hpcflow.usercode.buffers import load_buffer

    with open(blob_path(root, value.blob), "rb") if value.blob else io.BytesIO(data) as file:
        names = file.readline().decode().split() if file.read(1) == _LISTS_BUFFERS else []
        if not names:
            file.seek(0)
        buffers = [load_buffer(root, name) for name in names]
        if resolve is None:
            return pickle.load(file, buffers=buffers)
        unpickler = _Unpickler(file, buffers=buffers)
        unpickler.resolve = resolve
        return unpickler.load()
