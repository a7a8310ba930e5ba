"""Collecting the results of many steps, of which a few may fail."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, overload

from hpcflow.graph.context import Context
from hpcflow.graph.outcomes import Outcome
from hpcflow.graph.values import END
from hpcflow.pytask.pickling import Unsendable, pack, unpack
from hpcflow.steps.calls import chore_of, create_chore
from hpcflow.steps.execution import Execution, current, perform
from hpcflow.steps.promise import promise_of
from hpcflow.util.errors import HpcflowError

K = TypeVar("K")
T = TypeVar("T")
_SURVIVORS = "survivors"


@overload
def gather(items: Mapping[K, T], *, allow_failed: int = 0) -> dict[K, T]: ...  # type: ignore[overload-overlap]
@overload
def gather(items: Iterable[T], *, allow_failed: int = 0) -> list[T]: ...
def gather(items: Any, *, allow_failed: int = 0) -> Any:
    """A promise of the items whose steps succeed, as a dict or a list. It does not wait.

    An item is a promise, or anything that holds promises. Up to `allow_failed` items may fail: the run
    can still succeed, and `resume` leaves them be.
    """
    keyed = isinstance(items, Mapping)
    pairs = list(items.items() if keyed else enumerate(items))
    try:
        name = create_chore(current(), "steps.gather", (pairs, keyed, int(allow_failed)), tolerant=True)
    except Unsendable as error:
        raise TypeError(f"An item of gather() cannot be sent: {error}.") from None
    return promise_of((name, _SURVIVORS))


def run_gather(ctx: Context) -> Outcome | None:
    return perform(ctx, _sift)


def _sift(execution: Execution) -> None:
    """The survivors stay promises, so their values are never loaded here."""
    root = execution.root
    pairs, keyed, allowed = unpack(root, chore_of(execution), promise_of)
    survivors, blamed, to_excuse = {}, [], []
    for label, item in pairs:
        keys = pack(root, item).needs
        if failed := execution.failures([*keys, *((producer, END) for producer, _ in keys)]):
            blamed.append(failed[0])
            to_excuse += [*failed, *(producer for producer, _ in keys)]
        else:
            survivors[label] = item
    if len(blamed) > allowed:
        raise HpcflowError(
            f"{len(blamed):,} of the {len(pairs):,} items of gather() failed, "
            f"and allow_failed is {allowed:,}: {', '.join(blamed[:10])}{', ...' if blamed[10:] else '.'}"
        )
    if to_excuse:
        execution.ctx.tolerate(dict.fromkeys(to_excuse))
    kept = survivors if keyed else list(survivors.values())
    execution.set_output(_SURVIVORS, pack(root, kept, listed=True))
