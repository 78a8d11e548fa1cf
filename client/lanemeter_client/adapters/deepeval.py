"""The adapter for DeepEval, which has no hooks.

A case is a test case, by its name, and its score is whether it passed. Inside another case, such as
a pytest test, only the roles are set.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import TYPE_CHECKING, Any

from lanemeter_client import scope
from lanemeter_client.adapters import in_role, intercept, is_refusal
from lanemeter_client.cases import report_case_count, report_ending
from lanemeter_client.names import case_name
from lanemeter_client.patching import adapting, around, around_async

if TYPE_CHECKING:
    from lanemeter_client.patching import Function
    from lanemeter_client.scope import Scope

HARNESS = "deepeval"

# The scope to go back to, while evaluate() is in one of its test cases.
_OUTER_SCOPE: ContextVar[Scope | None] = ContextVar("lanemeter_deepeval_outer", default=None)


def adapt_metrics(base_metric: ModuleType) -> None:
    for base in (
        base_metric.BaseMetric,
        base_metric.BaseConversationalMetric,
        base_metric.BaseArenaMetric,
    ):
        _adapt_subclasses(base)


def _adapt_subclasses(base: Any) -> None:
    original = base.__init_subclass__.__func__

    def init_subclass(metric: type, /, **options: Any) -> None:
        original(metric, **options)
        with adapting(HARNESS):
            _adapt_metric(metric)

    base.__init_subclass__ = classmethod(init_subclass)


def _adapt_metric(metric: type) -> None:
    if inspect.isfunction(vars(metric).get("measure")):
        intercept(HARNESS, metric, "measure", labels=_judge_labels)
        around(metric, "measure")(_measure)
    if inspect.iscoroutinefunction(vars(metric).get("a_measure")):
        intercept(HARNESS, metric, "a_measure", labels=_judge_labels)
        around_async(metric, "a_measure")(_measure_async)


def _judge_labels(arguments: dict[str, Any]) -> Scope:
    name = getattr(arguments.get("test_case"), "name", None)
    if name and "case" not in scope.current():
        return {"role": "judge", "case": case_name(name)}
    return {"role": "judge"}


def _measure(original: Function, metric: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _ignoring_refusals(metric):
        return original(metric, *args, **kwargs)


async def _measure_async(original: Function, metric: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _ignoring_refusals(metric):
        return await original(metric, *args, **kwargs)


@contextlib.contextmanager
def _ignoring_refusals(metric: Any) -> Iterator[None]:
    """Act as `ignore_errors`, for refusals alone. A nested metric still raises to its caller."""
    try:
        yield
    except Exception as error:
        in_evaluate = _OUTER_SCOPE.get() is not None
        in_another_metric = scope.current().get("role") == "judge"
        if in_another_metric or not in_evaluate or not is_refusal(error):
            raise
        metric.error = str(error)
        metric.score = None
        metric.success = False


def adapt_evaluation(e2e: ModuleType) -> None:
    """Each test case starts by making its record and ends by filing it, in the same task."""
    total = 0

    def count(arguments: dict[str, Any]) -> Scope:
        nonlocal total
        if "case" not in scope.current():
            total += len(arguments["test_cases"])
            report_case_count(total)
        return {}

    for name in ("execute_test_cases", "a_execute_test_cases"):
        intercept(HARNESS, e2e, name, labels=count, after=lambda _: _OUTER_SCOPE.set(None))
    around(e2e.TestRunManager, "update_test_run")(_leave_case)
    around(e2e, "create_api_test_case")(_enter_case)


def _enter_case(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    record = original(*args, **kwargs)
    with adapting(HARNESS):
        if "case" not in scope.current():
            _OUTER_SCOPE.set(scope.current())
            scope.change(case=case_name(record.name))
    return record


def _leave_case(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    with adapting(HARNESS):
        outer_scope = _OUTER_SCOPE.get()
        if outer_scope is not None:
            case = scope.current()
            scope.CURRENT.set(outer_scope)
            _OUTER_SCOPE.set(None)
            _report(case, args[1] if len(args) > 1 else kwargs["api_test_case"])
    return original(*args, **kwargs)


def _report(case: Scope, record: Any) -> None:
    measured = record.metrics_data or ()
    if any(metric.error or metric.score is None for metric in measured):
        report_ending(case, "error")
    else:
        report_ending(case, "finished", record.success if measured else None)


def adapt_simulator(module: ModuleType) -> None:
    """A conversation is not reported as ended, since its judge is still to come."""
    simulator = module.ConversationSimulator
    intercept(HARNESS, simulator, "generate_turn_from_callback", labels=in_role("agent"))
    intercept(HARNESS, simulator, "a_generate_turn_from_callback", labels=in_role("agent"))
    intercept(HARNESS, simulator, "_simulate_single_conversation", labels=_simulator_labels)
    intercept(HARNESS, simulator, "_a_simulate_single_conversation", labels=_simulator_labels)


def _simulator_labels(arguments: dict[str, Any]) -> Scope:
    name = arguments["golden"].name or f"conversational_test_case_{arguments['index']}"
    return {"role": "synthetic_user", "case": scope.current().get("case") or case_name(name)}
