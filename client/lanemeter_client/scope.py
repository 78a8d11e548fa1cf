"""The scope: the case, lane and tags that the running code belongs to.

asyncio carries it into tasks, as it does any context variable. The `follow_` patches carry it, and
no other context, into threads and pools.
"""

from __future__ import annotations

import os
import sys
from contextvars import ContextVar
from types import MethodType

from lanemeter_client.patching import TAGGING, around

TYPE_CHECKING = False  # importing typing would take longer than the rest of the start-up
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any, TypedDict

    from typing_extensions import Unpack

    from lanemeter_client.patching import Function

    class Scope(TypedDict, total=False):
        """Tasks and threads share a scope. Only `tagged_arms` and `harness_case` ever change."""

        case: str
        arm: str  # given with the case, so that no tag inside it moves a call to another case
        tagged_arms: list[str]  # the values of the tag `arm` so far in the block of `case()`
        attempt: int  # when the harness last began the case afresh, if it says so
        outer_cases: tuple[str, ...]  # the enclosing cases, which cannot end before this one
        harness_case: HarnessCase  # the enclosing case, if a built-in hook or pytest named it
        harness_arm: str  # named by a built-in hook, so it gives way to the user's
        lane: str  # named by the user, so a lane that does not exist is an error
        role: str  # named by the harness; the proxy uses it as the lane if there is such a lane
        tags: dict[str, str]


CURRENT: ContextVar[Scope] = ContextVar("lanemeter_scope")

# The id of the outermost process that has entered a case. Its subprocesses inherit the variable.
_EVAL_PROCESS = "LANEMETER_EVAL_PROCESS"
_POOL_METHODS = (
    "apply_async",
    "map",
    "map_async",
    "starmap",
    "starmap_async",
    "imap",
    "imap_unordered",
)


class Visit:
    """One call of a function, or one `with` block, and the scope that it runs in."""

    def __init__(self, inside: Scope) -> None:
        self.scope = inside

    def on_yield(self, item: object) -> None:
        pass

    def on_end(self, result: object, error: BaseException | None) -> None:
        pass


class HarnessCase:
    """A case that a harness named, and what the user's own code has said inside it, which wins."""

    def __init__(self, harness: str, name: str) -> None:
        self.harness = harness
        self.name = name
        self.users_cases: dict[tuple[str, str], Scope] = {}  # by id and arm
        self.has_users_score = False
        self.has_failed = False  # in any of its parts so far
        self.scores: dict[str, float] = {}  # the harness's own so far, by name


def current() -> Scope:
    return CURRENT.get({})


def arm_of(scope: Scope) -> str:
    """Return the arm that was given with the case, else by a tag, else by the harness, else "".

    A tag that covers only a part of a case names the arm of the rest too, unless there are several.
    """
    named = scope.get("arm") or scope.get("tags", {}).get("arm")
    tagged = scope.get("tagged_arms", [])
    return named or (tagged[0] if len(tagged) == 1 else scope.get("harness_arm", ""))


def as_the_user_named(scope: Scope) -> Scope:
    """Return the scope. If the user has named one case inside a harness's, that takes its place."""
    theirs = scope.get("harness_case")
    if theirs is None or theirs.name != scope.get("case") or len(theirs.users_cases) != 1:
        return scope
    return {**scope, **next(iter(theirs.users_cases.values()))}


def _current_with(changes: Scope) -> Scope:
    if "case" in changes and os.environ.get("LANEMETER_URL"):
        os.environ.setdefault(_EVAL_PROCESS, str(os.getpid()))
    return {**current(), **changes}


def change(**changes: Unpack[Scope]) -> None:
    """Change the scope for the rest of this task or thread, where no block can wrap the work."""
    CURRENT.set(_current_with(changes))


class replaced:  # noqa: N801 (it is used as a function)
    """Runs a block in this scope, in place of the current one."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def __enter__(self) -> None:
        self._before = current()
        CURRENT.set(self._scope)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # A generator that was dropped is closed at any time, perhaps in the middle of another case.
        if isinstance(error, GeneratorExit) and current() is not self._scope:
            return
        CURRENT.set(self._before)  # reset() would raise in a generator that another task closes


def with_changes(changes: Scope) -> Scope:
    """Return the current scope with these changes. A new case is nested in the current one."""
    outer = current()
    if "case" in outer and changes.get("case", outer["case"]) != outer["case"]:
        changes = {**changes, "outer_cases": (*outer.get("outer_cases", ()), outer["case"])}
    return _current_with(changes)


def changed(**changes: Unpack[Scope]) -> replaced:
    """Run a block in the current scope with these changes."""
    return replaced(with_changes(changes))


def leave_case() -> None:
    """Drop the case for the rest of this task or thread, or of the enclosing block."""
    remaining = current().copy()
    remaining.pop("case", None)
    CURRENT.set(remaining)


def started_by_an_eval() -> bool:
    """Return whether an ancestor of this process has entered a case.

    A coding eval runs pytest to grade its agent, and so does the agent. Those tests are not cases.
    """
    this_process = str(os.getpid())
    return os.environ.get(_EVAL_PROCESS, this_process) != this_process


class _ScopedFunction:
    """A function that runs in the scope where it was submitted. It pickles if the function does."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._scope = current()
        self._process = os.getpid()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            # An empty scope is set too, since a pool's worker has that of the case that started it.
            with replaced(self._scope):
                return self._function(*args, **kwargs)
        finally:
            if os.getpid() != self._process:
                _flush_reports()  # a pool may kill its worker as soon as it has the result


def _flush_reports() -> None:
    if "lanemeter_client.proxy" in sys.modules:  # otherwise nothing has been reported
        from lanemeter_client.proxy import report_queue

        report_queue().flush()


def follow_threads(threading: ModuleType) -> None:
    @around(threading.Thread, "start")
    def start(original: Function, thread: Any) -> None:
        if current():
            with TAGGING:
                _carry_into(thread)
        original(thread)


def _carry_into(thread: Any) -> None:
    run = _ScopedFunction(thread.run)

    def run_once(self: Any) -> None:
        vars(self).pop("run", None)  # breaks a reference cycle, which would keep the thread alive
        run()

    thread.run = MethodType(run_once, thread)  # tracers such as Sentry's expect a method


def follow_thread_pools(module: ModuleType) -> None:
    around(module.ThreadPoolExecutor, "submit")(_submit_to_executor)


def follow_process_pools(module: ModuleType) -> None:
    around(module.ProcessPoolExecutor, "submit")(_submit_to_executor)


def follow_multiprocessing_pools(module: ModuleType) -> None:
    for name in _POOL_METHODS:
        around(module.Pool, name)(_submit_to_pool)


def _submit_to_executor(
    original: Function, executor: object, function: Function, /, *args: Any, **kwargs: Any
) -> Any:
    return original(executor, _ScopedFunction(function), *args, **kwargs)


def _submit_to_pool(
    original: Function, pool: object, /, func: Function, *args: Any, **kwargs: Any
) -> Any:
    return original(pool, _ScopedFunction(func), *args, **kwargs)
