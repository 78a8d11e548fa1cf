"""The hooks for pydantic-evals. A case's score is the share of its assertions that hold."""

from __future__ import annotations

import statistics

from lanemeter_client.hooks import Hook, Names
from lanemeter_client.hooks.paths import name_of


def _case(names: Names) -> str:
    name = names["source_case_name"] or names["report_case_name"]
    return "/".join(filter(None, (names["self"].name, name)))


def _has_failed(names: Names) -> bool:
    result = names["result"]
    return hasattr(result, "error_message") or bool(result.evaluator_failures)


def _score(names: Names) -> float | None:
    """With no assertion, it is the first numeric score."""
    if assertions := names["result"].assertions.values():
        return float(statistics.mean(each.value for each in assertions))
    return next(iter(_scores(names).values()), None)


def _scores(names: Names) -> dict[str, float]:
    result = names["result"]
    return {name: each.value for name, each in {**result.assertions, **result.scores}.items()}


HOOKS = (
    Hook(
        "pydantic_evals.dataset:Dataset.evaluate",
        arm=lambda names: names["name"] or names["task_name"] or name_of(names["task"]),
        case_count=lambda names: len(names["self"].cases) * names["repeat"],
    ),
    Hook(
        "pydantic_evals.dataset:Dataset.evaluate._handle_case",
        case=_case,
        score=_score,
        scores=_scores,
        error=_has_failed,
    ),
    Hook("pydantic_evals.dataset:_run_task", lane="agent"),
    Hook("pydantic_evals.dataset:run_evaluator", lane="judge"),
)
