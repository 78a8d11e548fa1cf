"""The hooks for Opik. A case is a dataset's item, and its score is the first metric's."""

from __future__ import annotations

from lanemeter_client.hooks import Hook, Names
from lanemeter_client.hooks.paths import name_of

_ENGINE = "opik.evaluation.engine.engine:EvaluationEngine"


def _count(names: Names) -> int:
    trials = names["default_execution_policy"].get("runs_per_item", 1)
    return int((names["total_items"] or 0) * trials)


def _scoring(function: str, lane: str, case: str) -> Hook:
    return Hook(
        function,
        lane=lane,
        case=case,
        trial=lambda names: names["trial_id"] + 1,
        score=lambda names: next((each.value for each in names["result"].score_results), None),
        scores=lambda names: {each.name: each.value for each in names["result"].score_results},
        error=lambda names: any(each.scoring_failed for each in names["result"].score_results),
    )


HOOKS = (
    Hook(f"{_ENGINE}.run_and_score", arm=lambda names: name_of(names["task"]), case_count=_count),
    _scoring(f"{_ENGINE}._compute_test_result_for_llm_task", "agent", "item.id"),
    # This runs inside the one above, or alone where an experiment is scored again.
    _scoring(
        f"{_ENGINE}._compute_test_result_for_test_case", "judge", "test_case_.dataset_item_id"
    ),
    Hook(f"{_ENGINE}._compute_scores_for_test_case_with_task_span", lane="judge"),
    Hook("opik.simulation.simulated_user:SimulatedUser.generate_response", lane="synthetic_user"),
)
