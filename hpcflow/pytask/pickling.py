"""Python objects as `Value`s.

Functions and classes travel by name where a worker can import them, and whole where it cannot: from a
notebook, from inside a function, or as a lambda.
"""

from __future__ import annotations

import contextlib
import io
import marshal
import mmap
import os
import pickle
import pickletools
import sys
from collections.abc import Callable
from itertools import islice
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from msgspec import Raw, json

from hpcflow.graph.model import NULL
from hpcflow.graph.values import INLINE_LIMIT, Key, Value
from hpcflow.instance.blobs import blob_path, store_blob
from hpcflow.pytask.importing import is_importable
from hpcflow.pytask.paths import Producer, is_path, reduce_path, unpacking_root
from hpcflow.util.errors import HpcflowError
from hpcflow.util.units import MIB

PROMISED = "$promised"  # in a listing, the only key of an object that stands for another output
ATOMS = frozenset({int, float, bool, str, bytes, complex, type(None)})
_MOST_LISTED = 4 * MIB
_LISTS_BUFFERS = b"B"  # a pickle never starts with this


class PendingOutput(NamedTuple):
    """Stands, at any depth of a packed object, for an output that may not exist yet.

    A front end's own promise can have a method `_sent_as_()`, which returns a Pending or any other
    object to be packed and fingerprinted in its place.
    """

    group: str
    output: str


class Unsendable(TypeError):
    """The object cannot be pickled."""


def identity(obj: object) -> object:
    return obj


def reduce_code(code: CodeType) -> Any:
    """Unlike cloudpickle's way, this keeps the file's name for tracebacks, and notes the Python."""
    return _load_code, (sys.version_info[:2], marshal.dumps(code))


def _load_code(version: tuple[int, int], data: bytes) -> object:
    if version != sys.version_info[:2]:
        raise HpcflowError(
            "code from a notebook, or from inside a function, runs only under the Python that sent it, "
            f"{'.'.join(map(str, version))}, but this is {sys.version.split()[0]}.\n"
            "  Define it at the top level of a file, and import it."
        )
    return marshal.loads(data)


class _Packing:
    """What both picklers add to `pickle`."""

    needs: dict[Key, None]
    root = ""
    producer: Producer | None = None

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)  # isinstance() would make a promise wait
        if kind is PendingOutput:
            self.needs[obj.group, obj.output] = None
            return PendingOutput, tuple(obj)
        if kind is FunctionType or issubclass(kind, type):
            return NotImplemented if is_importable(obj) else self.whole(obj)
        if kind is CodeType:
            return reduce_code(obj)
        if hasattr(kind, "_sent_as_"):
            return identity, (obj._sent_as_(),)
        return reduce_path(obj, self.root, self.producer) if is_path(kind) else NotImplemented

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
    root: str, obj: object, producer: Producer | None, pickler_class: type[_Pickler]
) -> tuple[memoryview, list[str], tuple[Key, ...]]:
    buffers: list[str] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if len(view := buffer.raw()) >= LARGE_BUFFER:
            buffers.append(store_buffer(root, view))
        return len(view) < LARGE_BUFFER

    file = io.BytesIO()
    pickler = pickler_class(file, 5, buffer_callback=stays_inside)
    pickler.needs, pickler.root, pickler.producer = {}, root, producer
    pickler.dump(obj)
    return file.getbuffer(), buffers, tuple(pickler.needs)


def pack(root: str, obj: object, listed: bool = False, producer: Producer | None = None) -> Value:
    """A copy of `obj`, with large parts in the instance's blobs. Raises Unsendable.

    `Value.needs` has the key of each Pending in it. `listed` fills in `Value.json`. `maker` is the task
    whose output it is.
    """
    if type(obj) in ATOMS and len(data := pickle.dumps(obj, 5)) <= INLINE_LIMIT // 8:
        return Value(data, "", as_json(obj) if listed else NULL)
    try:
        try:
            stream, buffers, needs = _dump(root, obj, producer, _Pickler)
        except (pickle.PicklingError, TypeError, AttributeError):
            stream, buffers, needs = _dump(root, obj, producer, _cloud_pickler())
    except OSError:
        raise
    except Exception as error:
        raise Unsendable(str(error)) from None
    header = _LISTS_BUFFERS + " ".join(buffers).encode() + b"\n" if buffers else b""
    value = Value(needs=needs)
    if len(header) + len(stream) > INLINE_LIMIT:
        value.blob = store_blob(root, [header, stream])
    else:
        value.data = header + stream
    if listed and not buffers and len(stream) <= _MOST_LISTED:
        text = as_json(obj)
        if len(text) > INLINE_LIMIT:
            value.json_blob = store_blob(root, [memoryview(text)])
        else:
            value.json = text
    return value


def _plain(obj: object) -> object:
    if hasattr(type(obj), "_sent_as_"):
        sent = obj._sent_as_()  # type: ignore[attr-defined]
        return {PROMISED: sent} if type(sent) is PendingOutput else sent
    if hasattr(obj, "tolist"):
        return obj.tolist()
    if hasattr(obj, "__fspath__"):
        return obj.__fspath__()
    raise TypeError


class _Allowance:
    """A file that takes only so many bytes."""

    def __init__(self, size: int) -> None:
        self.left = size

    def write(self, data: Any) -> None:
        self.left -= memoryview(data).nbytes
        if self.left < 0:
            raise OverflowError


def as_json(obj: object, limit: int = _MOST_LISTED) -> Raw:
    """`obj` for a listing, or null if JSON cannot hold it in about `limit` bytes."""
    try:
        if type(obj) not in ATOMS:
            # JSON writes a shared part out each time, so measure the object in the same way first.
            measure = _Pickler(_Allowance(limit), 5)
            measure.fast, measure.needs = True, {}
            measure.dump(obj)
        return Raw(_encode_json(obj))
    except Exception:  # it runs the user's own code, and a listing is not worth a failure
        return NULL


_encode_json = json.Encoder(enc_hook=_plain).encode


class _Unpickler(pickle.Unpickler):
    resolve: Callable[[Key], object]

    def find_class(self, module: str, name: str) -> Any:
        if name == "PendingOutput" and module == __name__:
            return lambda *key: self.resolve(key)
        return super().find_class(module, name)


def unpack(root: str, value: Value, resolve: Callable[[Key], object] | None = None) -> Any:
    """A new copy of the object, with `resolve(key)` in place of each Pending. Call `open_code` first."""
    unpacking_root.set(root)
    data = value.data
    if not (value.blob or value.needs or data[:1] == _LISTS_BUFFERS):
        return pickle.loads(data)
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


MOST_OPERATIONS = 1_000_000  # of one pickle that are looked at for paths


def paths_in(root: str, value: Value) -> list[str]:
    """Read without unpickling, which may need what only the image has."""
    texts: list[str] = []
    with open(blob_path(root, value.blob), "rb") if value.blob else io.BytesIO(value.data) as file:
        if file.read(1) == b"\x80":
            file.seek(0)
        else:
            file.readline()  # the names of its buffers
        with contextlib.suppress(ValueError):  # not a pickle
            parts = ""  # a pathlib.Path is pickled as its parts
            for operation, text, _ in islice(pickletools.genops(file), MOST_OPERATIONS):
                if isinstance(text, str):
                    parts = os.path.join(parts, text) if parts or text == "/" else ""
                    texts += [text] if text.startswith("/") else []
                elif parts and operation.name != "MEMOIZE":
                    texts.append(parts)
                    parts = ""
    return texts


LARGE_BUFFER = MIB
_MAPPED = 32 * MIB  # each mapping holds a file descriptor, so only the largest get one
_recent: dict[tuple[str, int, bytes], str] = {}


def store_buffer(root: str, view: memoryview) -> str:
    """The blob of these bytes. Passing an array again costs a comparison, which is cheaper than a hash."""
    key = root, len(view), view[:: len(view) // 64 + 1].tobytes()
    name = _recent.get(key)
    if name is None or not _holds(blob_path(root, name), view):
        if len(_recent) > 1000:
            _recent.clear()
        name = _recent[key] = store_blob(root, [view])
    return name


def _holds(path: str, view: memoryview) -> bool:
    with open(path, "rb", buffering=0) as file:
        block, at = bytearray(MIB // 4), 0
        while count := file.readinto(block):
            if not block.startswith(view[at : at + count]):
                return False
            at += count
    return at == len(view)


def load_buffer(root: str, name: str) -> mmap.mmap | bytearray:
    """A private, writable copy. The largest share their pages between readers until they are changed."""
    with open(blob_path(root, name), "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size >= _MAPPED:
            return mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY)
        block = bytearray(size)
        file.readinto(block)
        return block
