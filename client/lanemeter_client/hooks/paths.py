"""Paths, such as `result.rows[0]["exact match"]`, and the ids and scores that they lead to.

A path reads attributes, keys and indexes, and calls nothing. What it finds may be a prompt, so no
message here holds a value.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any, NamedTuple

from lanemeter_client.hooks import Names, Source

_FIRST_STEP = re.compile(r"[^\W\d]\w*")
_STEP = re.compile(
    r"""\.(?P<name>[\w-]+)
    | \[ (?P<index>-?[0-9]+) \]
    | \[ (?P<quote>["']) (?P<key>.*?) (?P=quote) \]""",
    re.VERBOSE,
)
_ID = re.compile(r"[\w.:/#@+=~\[\]-]{1,100}", re.ASCII)
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+>")
_METHODS = (MethodType, BuiltinMethodType)
_DIGEST_CHARACTERS = 12
_MAX_LISTED_NAMES = 20
_VERDICTS = {
    **dict.fromkeys(("true", "yes", "pass", "passed", "correct", "success"), 1.0),
    **dict.fromkeys(("false", "no", "fail", "failed", "incorrect", "failure"), 0.0),
}


class NotFound(Exception):
    """A hook's function or value is not there. The message says what is."""


class _Step(NamedTuple):
    key: str | int
    is_attribute: bool  # it was written with a dot


@functools.cache
def parse(path: str) -> tuple[_Step, ...]:
    """Return a path's steps. Raises ValueError if it is no path."""
    match = _FIRST_STEP.match(path)
    steps = [_Step(match[0], is_attribute=False)] if match else []
    while match and match.end() < len(path):
        match = _STEP.match(path, match.end())
        if match:
            key = int(match["index"]) if match["index"] else match["name"] or match["key"]
            steps.append(_Step(key, is_attribute=bool(match["name"])))
    if match is None:
        raise ValueError(
            'expected a path like task.id or result.rows[0]["exact match"], '
            "which can call and compute nothing"
        )
    if any(step.is_attribute and str(step.key).startswith("__") for step in steps):
        raise ValueError("a path cannot read an attribute that starts with __")
    return tuple(steps)


def first_names(source: Source) -> set[str]:
    """Return the names from which these paths start."""
    paths = (source,) if isinstance(source, str) else source if isinstance(source, tuple) else ()
    return {str(parse(path)[0].key) for path in paths}


def read(source: Source, names: Names) -> Any:
    """Return the value at a path. A None on the way gives None."""
    if source is None or callable(source):
        return source and source(names)
    if isinstance(source, tuple):
        return tuple(read(path, names) for path in source)
    value: Any = names
    for step in parse(source):
        if value is None:
            break
        try:
            value = _take(value, step)
        except LookupError:
            found = listed(value if isinstance(value, Mapping) else dir(value))
            if value is names:
                raise NotFound(f"there is no argument {step.key!r}; found {found}") from None
            holder = f"a {type(value).__name__} with {found}"
            raise NotFound(f"{source} has no {step.key!r}; found {holder}") from None
    return value


def _take(value: Any, step: _Step) -> Any:
    keys = [step.key]
    if isinstance(step.key, str) and step.key.isdecimal():
        keys.append(int(step.key))
    for key in keys:
        if isinstance(value, Mapping) and key in value:  # a defaultdict must gain no key
            return value[key]
    if step.is_attribute:
        with contextlib.suppress(AttributeError):
            attribute = getattr(value, str(step.key))
            if not isinstance(attribute, _METHODS):  # which may hide a key of its name
                return attribute
    if not isinstance(value, (Mapping, str)):
        for key in keys:
            with contextlib.suppress(LookupError, TypeError):
                return value[key]
    raise LookupError


def listed(names: Iterable[object]) -> str:
    """Return the public names for a warning. A key that is no identifier may be a prompt."""
    texts = [name for name in names if isinstance(name, str) and name.isidentifier()]
    public = [name for name in texts if _ID.fullmatch(name) and not name.startswith("__")]
    public.sort(key=lambda name: name.startswith("_"))
    more = ", ..." if len(public) > _MAX_LISTED_NAMES else ""
    return ", ".join(public[:_MAX_LISTED_NAMES]) + more or "no names"


def read_name(source: Source, names: Names) -> str | None:
    """Return the name of a sample or an arm. A function's answer is taken as it is."""
    if isinstance(source, tuple):
        parts = [read_name(path, names) for path in source]
        return "/".join(filter(None, parts)) if all(parts) else None
    value = read(source, names)
    if value is None or (isinstance(value, str) and not value):
        return None
    return str(value) if callable(source) else id_of(value)


def id_of(value: object) -> str:
    """Return the value if it looks like an id, and otherwise a digest that every run agrees on."""
    if isinstance(value, enum.Enum):
        value = value.name
    if isinstance(value, (type, FunctionType, MethodType)):
        value = value.__name__
    has_own_text = type(value).__str__ is not object.__str__ or isinstance(value, (int, float))
    if has_own_text and _ID.fullmatch(str(value)):
        return str(value)
    text = json.dumps(_plain(value), sort_keys=True)
    return "~" + hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_CHARACTERS]


def _plain(value: object) -> object:
    """Return the contents as JSON's types, since a repr may hold an address or be cut short."""
    if isinstance(value, (str, int, float)) or value is None:
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, (set, frozenset)):
        return sorted(map(str, value))
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return [_plain(each) for each in value]
    for contents in ("to_dict", "tolist"):  # of pandas and NumPy, whose text is cut short
        if type(value).__module__.startswith(("pandas", "numpy")) and hasattr(value, contents):
            return _plain(getattr(value, contents)())
    if type(value).__str__ is object.__str__ and hasattr(value, "__dict__"):
        return _plain(vars(value))
    return _ADDRESS.sub("", str(value))


def number_of(value: Any) -> float | None:
    """Return a score as a number, or None if it is neither a number nor a verdict like "pass"."""
    if isinstance(value, enum.Enum):
        value = value.name if value.name.lower() in _VERDICTS else value.value
    if isinstance(value, str) and value.strip().lower() in _VERDICTS:
        return _VERDICTS[value.strip().lower()]
    try:
        return float(value)
    except (TypeError, ValueError):
        return None


def items_of(results: object) -> list[tuple[object, object]]:
    """Return the keys or indexes, with their items. An iterator is left for its owner to read."""
    if results is None:
        return []
    if isinstance(results, Mapping):
        return list(results.items())
    if isinstance(results, Sequence) and not isinstance(results, (str, bytes)):
        return list(enumerate(results))
    raise NotFound(f"expected a list or a dictionary; found a {type(results).__name__}")


def name_of(function: object) -> str | None:
    """Return the name of a harness's task as an arm: a function's own, or an object's class's."""
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    return None if function is None or name == "<lambda>" else str(name)


def id_of_row(row: object) -> str:
    """Return the id of a row of a dataset: its field `id`, or else a digest of the whole row."""
    found = row.get("id") if isinstance(row, Mapping) else getattr(row, "id", None)
    return id_of(row if found is None else found)
