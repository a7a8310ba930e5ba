"""The stand-in for a step's output."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Callable
from enum import Enum
from typing import Any

from hpcflow.graph.values import Key
from hpcflow.pytask.pickling import ATOMS, PendingOutput
from hpcflow.steps.execution import current

_UNFETCHED = object()


class Promise:
    """Acts as an output's value, and waits for that value on first use.

    Its own attributes start and end with an underscore, so that they hide none of the value's.
    """

    __slots__ = ("_key_", "_value_")
    _key_: Key
    _value_: Any

    def _sent_as_(self) -> object:
        """What is packed in its place: the output's key, unless a mutable value has been fetched."""
        value = self._value_
        if value is _UNFETCHED or type(value) in ATOMS or isinstance(value, (os.PathLike, Enum)):
            return PendingOutput(*self._key_)
        return value  # it may have been changed through the promise

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return value_of(self).__class__

    def __array__(self, *args: Any, **options: Any) -> Any:
        import numpy

        return numpy.asarray(value_of(self), *args, **options)

    def __reduce_ex__(self, protocol: object) -> Any:
        return operator.getitem, ((value_of(self),), 0)

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        return value_of(self)(*args, **options)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(value_of(self), name, value)

    def __setitem__(self, index: object, value: object) -> None:
        value_of(self)[value_of(index)] = value


class _MaybeInteger(Promise):
    """A promise that can serve as an index. One of a path must not: `os.stat` would see a descriptor."""

    __slots__ = ()

    def __index__(self) -> int:
        return operator.index(value_of(self))


PROMISES = frozenset({Promise, _MaybeInteger})  # isinstance() would wait
_set_key = vars(Promise)["_key_"].__set__
_set_value = vars(Promise)["_value_"].__set__


def promise_of(key: Key, of_path: bool = False) -> Promise:
    """A new promise of an output, which is asked for at the running task's next wait."""
    promise = Promise() if of_path else _MaybeInteger()
    _set_key(promise, key)
    _set_value(promise, _UNFETCHED)
    current().unwatched.append(key)
    return promise


def value_of(obj: Any) -> Any:
    """Wait for a promise. Anything else is its own value."""
    if type(obj) not in PROMISES:
        return obj
    value = obj._value_
    if value is _UNFETCHED:
        value = current().fetch(obj._key_)
        _set_value(obj, value)
    return value


def _forward(name: str, function: Callable[..., Any]) -> None:
    setattr(Promise, f"__{name}__", lambda self, *args: function(value_of(self), *map(value_of, args)))


def _forward_operator(name: str, function: Callable[..., Any]) -> None:
    _forward(name, function)
    setattr(Promise, f"__r{name}__", lambda self, other: function(other, value_of(self)))


def _forward_all() -> None:
    """Give Promise the special methods, each of which waits and then applies to the value."""
    for name in "add sub mul matmul truediv floordiv mod lshift rshift and xor or".split():  # noqa: SIM905
        _forward_operator(name, getattr(operator, f"__{name}__"))
        _forward(f"i{name}", getattr(operator, f"i{name}"))
    for name in "eq ne lt le gt ge neg pos abs invert ipow contains getitem delitem".split():  # noqa: SIM905
        _forward(name, getattr(operator, name))
    _forward_operator("pow", pow)
    _forward_operator("divmod", divmod)
    conversions = bool, int, float, complex, str, bytes, repr, format, hash, round, os.fspath
    others = len, iter, next, reversed, dir, getattr, delattr, math.floor, math.ceil, math.trunc
    functions: tuple[Any, ...] = (*conversions, *others)
    for function in functions:
        _forward(function.__name__, function)
    _forward("enter", lambda value: value.__enter__())
    _forward("exit", lambda value, *error: value.__exit__(*error))


_forward_all()
