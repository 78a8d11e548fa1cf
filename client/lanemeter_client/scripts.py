"""Applies the user's hooks to a module while it runs, as soon as it has defined their functions.

A script is never imported, and has done its work by its last line. Nor is a file that a harness
loads by its path. So `imports` says when a hooked file starts, and its top-level lines are traced
up to the definitions. A debugger or coverage keeps the tracer that it has set.
"""

from __future__ import annotations

import dis
import sys

from lanemeter_client.imports import MAIN_MODULES
from lanemeter_client.patching import TAGGING

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence
    from types import CodeType, FrameType
    from typing import Any


def follow(code: CodeType, functions: Sequence[str]) -> None:
    """Trace a file that is about to run, which may define these `module:qualified.name`s."""
    if getattr(sys.gettrace(), "__module__", __name__) == __name__:
        _Tracer(code, functions).start()


class _Awaited:
    """A hooked function of a running file, and where that file defines its top-level name."""

    def __init__(self, function: str, module: CodeType) -> None:
        self._function = function
        self._name = function.partition(":")[2].partition(".")[0]
        self._is_absent = self._name not in module.co_names
        self._hooked: object = None
        definitions = [each for each in module.co_consts if isinstance(each, type(module))]
        # If the name is absent, a warning waits until it can list the others.
        self._last_line = _last_line(
            each
            for each in definitions
            if each.co_name == self._name or (self._is_absent and each.co_name.isidentifier())
        )
        self._is_redefined = _is_in_loop(module, self._name)

    def apply_if_ready(self, frame: FrameType, *, has_ended: bool) -> bool:
        """Return whether there is nothing more to wait for."""
        namespace = frame.f_globals
        module = namespace.get("__name__", "")
        if module.endswith("." + self._function.partition(":")[0]):
            return True  # it is another package's file of the same name
        if not has_ended and (frame.f_lineno or 0) <= self._last_line:
            return False
        if self._is_absent and module not in MAIN_MODULES:
            return True  # an import is hooked at its end, when `*` may have brought the name
        if self._is_absent or namespace.get(self._name, self._hooked) is not self._hooked:
            from lanemeter_client.hooks import configured

            configured.apply(self._function, namespace)
            self._hooked = namespace.get(self._name)
            return not self._is_redefined
        return False


class _Tracer:
    """Follows the top level of one file."""

    def __init__(self, code: CodeType, functions: Sequence[str]) -> None:
        self._code = code
        self._awaited = [_Awaited(function, code) for function in functions]
        self._outer = sys.gettrace()  # that of a hooked file which is importing this one

    def start(self) -> None:
        sys.settrace(self._on_call)

    def _on_call(self, frame: FrameType, event: str, _: object) -> Callable[..., Any] | None:
        return self._on_line if frame.f_code is self._code else None

    def _on_line(self, frame: FrameType, event: str, _: object) -> Callable[..., Any] | None:
        has_ended = event == "return"
        with TAGGING:
            self._awaited = [
                each
                for each in self._awaited
                if not each.apply_if_ready(frame, has_ended=has_ended)
            ]
        if self._awaited and not has_ended:
            return self._on_line
        frame.f_trace = None
        if sys.gettrace() == self._on_call:
            sys.settrace(self._outer)
        return None


def _last_line(definitions: Iterable[CodeType]) -> int:
    """Return a line in the last of these, past which an earlier one cannot be mistaken for it."""
    lines = (line or 0 for each in definitions for _, line in dis.findlinestarts(each))
    return max(lines, default=0)


def _is_in_loop(module: CodeType, name: str) -> bool:
    """Return whether a jump leads back over the place where the name is given a value."""
    steps = list(dis.get_instructions(module))
    jumps = [each for each in steps if each.opcode in (*dis.hasjrel, *dis.hasjabs)]
    stores = [each.offset for each in steps if "STORE" in each.opname and each.argval == name]
    return any(jump.argval <= store < jump.offset for jump in jumps for store in stores)
