"""Reads how a case went, from the `score`, `scores`, `error` and `each` of a hook."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

from lanemeter_client.hooks import Hook, Names
from lanemeter_client.hooks.paths import NotFound, id_of, items_of, number_of, read

if TYPE_CHECKING:
    from lanemeter_client.cases import Ended


class Outcome(NamedTuple):
    ended: Ended
    score: float | None = None
    named: Mapping[str, float] | None = None


def outcome_of(
    hook: Hook, names: Names, reading: Callable[[str], AbstractContextManager[object]] = nullcontext
) -> Outcome:
    """Return the outcome of a call that returned. A score of None or NaN is no score.

    Each key is read inside `reading(key)`, so that one which is missing need not lose the others.
    """
    with reading("error"):
        if read(hook.error, names):
            return Outcome("error")
    score = None
    with reading("score"):
        found = read(hook.score, names)
        score = number_of(found)
        if score is None and found is not None:
            raise NotFound(f"the score is a {type(found).__name__}, and no number or pass or fail")
    named = {}
    with reading("scores"):
        for name, value in items_of(read(hook.scores, names)):
            number = number_of(value)
            if number is not None and math.isfinite(number):
                named[str(name) if callable(hook.scores) else id_of(name)] = number
    return Outcome("finished", None if score is None or math.isnan(score) else score, named)


def with_result(arguments: Names, result: object) -> Names:
    """An argument that is itself called `result` stays, if the function returns nothing."""
    return {"result": None, **arguments} if result is None else {**arguments, "result": result}


def for_each(hook: Hook, names: Names) -> Iterator[dict[str, Any]]:
    """Yield the names for each of the results that a call returned together."""
    for key, item in items_of(read(hook.each, names)):
        yield {**names, "key": key, "item": item}
