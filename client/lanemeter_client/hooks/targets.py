"""Finds the function that a hook names, and wraps it.

A name may lead through a re-export, a class, an object or a decorator, and on into a function that
is defined inside another. A hook on a method covers its overrides.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from lanemeter_client import scope
from lanemeter_client.hooks.paths import NotFound, listed
from lanemeter_client.patching import TAGGING
from lanemeter_client.wrapping import inner_code, is_wrapped_by, is_wrapper, wrapped_code

if TYPE_CHECKING:
    from lanemeter_client.wrapping import Begin

_MAX_DECORATORS = 10


class Wrapping(NamedTuple):
    """What a hook does to its function."""

    begin: Begin
    begin_outside: Begin | None  # around the function's decorators, which may call a model too


def wrap(namespace: dict[str, Any], qualified_name: str, wrapping: Wrapping) -> None:
    """Wrap the function of this name among a module's globals. Raises NotFound if there is none."""
    names = qualified_name.replace(".<locals>", "").split(".")
    owner: object = None
    found: object = ModuleType("")
    vars(found).update(namespace)  # with its `__getattr__`, if it imports lazily
    for position, name in enumerate(names):
        if not hasattr(found, name):
            _wrap_inner(found, names[position - 1], names[position:], wrapping.begin)
            return
        owner, found = found, getattr(found, name)
    if inspect.isclass(owner):
        _wrap_method(owner, names[-1], wrapping)
    elif inspect.ismethod(found):
        _wrap_layers(found, names[-1], wrapping, only_for=found.__self__)
    elif inspect.isclass(found):
        raise NotFound(f"{names[-1]} is a class; name one of its methods: {_defined_in(found)}")
    elif not _layers(found, names[-1]) and callable(found):
        _wrap_layers(type(found).__call__, "__call__", wrapping, only_for=found)
    else:
        _wrap_layers(found, names[-1], wrapping)


def wrap_given(function: object, begin: Begin) -> None:
    """Wrap a function that a harness was given. For a callable object, wrap its class's objects."""
    while isinstance(function, functools.partial):
        function = function.func
    if inspect.isroutine(function):
        for outermost in _layers(function, "")[:1]:
            _wrap_function(outermost, begin, None)
    elif callable(function):
        for innermost in _layers(type(function).__call__, "__call__")[-1:]:
            _wrap_function(innermost, begin, only_for=type(function))


def _defined_in(owner: object) -> str:
    """List the functions and classes of a module, class or object, its own before imported ones."""
    module = getattr(owner, "__module__", getattr(owner, "__name__", None))
    members = {name: inspect.getattr_static(owner, name, None) for name in dir(owner)}
    names = [name for name, each in members.items() if callable(getattr(each, "__func__", each))]
    return listed(
        sorted(names, key=lambda name: getattr(members[name], "__module__", "") != module)
    )


def _layers(found: object, name: str) -> list[FunctionType]:
    """Return the functions from the outermost decorator to the `def` of this name, or the last."""
    layers = []
    for _ in range(_MAX_DECORATORS):
        found = getattr(found, "__func__", found)
        if isinstance(found, FunctionType):
            layers.append(found)
        found = _decorated_by(found, name)
        if found is None:
            break
    return layers


def _decorated_by(decorator: object, name: str) -> object:
    """Return what a decorator wraps. One that skips `functools.wraps` still holds on to it."""
    if isinstance(decorator, FunctionType) and decorator.__code__.co_name == name:
        return None
    if hasattr(decorator, "__wrapped__"):
        return decorator.__wrapped__
    if isinstance(decorator, FunctionType):
        held = [cell.cell_contents for cell in decorator.__closure__ or () if cell != CellType()]
    else:
        held = list(getattr(decorator, "__dict__", {}).values())
    return next((each for each in held if inspect.isfunction(each) and each.__name__ == name), None)


def _wrap_layers(found: object, name: str, wrapping: Wrapping, only_for: object = None) -> None:
    layers = _layers(found, name)
    if not layers:
        raise NotFound("it is not a function written in Python; name the one that it calls")
    _wrap_function(layers[-1], wrapping.begin, only_for)
    if wrapping.begin_outside and len(layers) > 1 and only_for is None:
        _wrap_function(layers[0], wrapping.begin_outside, None)


def _wrap_function(function: FunctionType, begin: Begin, only_for: object) -> None:
    code = function.__code__
    if only_for is not None and code.co_argcount:
        begin = _OnlyFor(only_for, code.co_varnames[0], begin)
    if not is_wrapped_by(code, begin):
        function.__code__ = wrapped_code(code, begin)


@dataclass(frozen=True)
class _OnlyFor:
    """Keeps a hook to one class or object, where others share the method."""

    owner: Any
    first_parameter: str
    begin: Begin

    def __call__(self, arguments: dict[str, Any]) -> scope.Visit:
        first = arguments[self.first_parameter]
        lineage = (first, *(first if inspect.isclass(first) else type(first)).__mro__)
        if any(each is self.owner for each in lineage):
            return self.begin(arguments)
        return scope.Visit(scope.current())


def _wrap_method(base: Any, name: str, wrapping: Wrapping) -> None:
    _wrap_for_class(base, base, name, wrapping)
    for subclass in _subclasses(base):
        with TAGGING:
            _wrap_for_class(subclass, base, name, wrapping)
    own = vars(base).get("__init_subclass__")

    def init_subclass(subclass: Any, /, **options: Any) -> None:
        if own is None:
            super(base, subclass).__init_subclass__(**options)
        else:
            own.__get__(None, subclass)(**options)
        with TAGGING:
            _wrap_for_class(subclass, base, name, wrapping)

    type.__setattr__(base, "__init_subclass__", classmethod(init_subclass))


def _subclasses(base: type) -> Iterator[type]:
    direct: list[type] = type.__subclasses__(base)
    for subclass in direct:
        yield subclass
        yield from _subclasses(subclass)


def _wrap_for_class(owner: type, base: type, name: str, wrapping: Wrapping) -> None:
    definer = next((each for each in owner.__mro__ if name in vars(each)), owner)
    method = inspect.getattr_static(owner, name)
    is_shared = base not in definer.__mro__ and not isinstance(method, staticmethod)
    _wrap_layers(method, name, wrapping, only_for=base if is_shared else None)


def _wrap_inner(outer: object, outer_name: str, names: Sequence[str], begin: Begin) -> None:
    """Wrap a function that another one defines, from the next time that it does so."""
    is_function = not isinstance(outer, (ModuleType, type))
    layers = _layers(outer, outer_name) if is_function else []
    if not layers:
        raise NotFound(f"there is no {names[0]!r}; found {_defined_in(outer)}")
    layers[-1].__code__ = _with_inner_wrapped(layers[-1].__code__, names, begin)


def _with_inner_wrapped(code: CodeType, names: Sequence[str], begin: Begin) -> CodeType:
    if not names:
        if not code.co_flags & inspect.CO_NEWLOCALS:
            raise NotFound(f"{code.co_name} is a class; name one of its methods")
        return code if is_wrapped_by(code, begin) else wrapped_code(code, begin)
    if is_wrapper(code):
        names = [code.co_name, *names]  # what it wraps comes first
    inner = [each for each in inner_code(code) if each.co_name == names[0]]
    if not inner:
        defined = listed(each.co_name for each in inner_code(code))
        raise NotFound(f"{code.co_name} defines no {names[0]!r}; found {defined}")
    changed = {id(each): _with_inner_wrapped(each, names[1:], begin) for each in inner}
    return code.replace(co_consts=tuple(changed.get(id(each), each) for each in code.co_consts))
