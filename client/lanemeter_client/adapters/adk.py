"""The hooks for Google ADK's eval. A case is `set/case`, and its score is whether it passed."""

from __future__ import annotations

from lanemeter_client.hooks import Hook, Names

_SERVICE = "google.adk.evaluation.local_eval_service:LocalEvalService"
_SIMULATOR = "google.adk.evaluation.simulation.user_simulator:UserSimulator"
_SCORES = {"PASSED": 1, "FAILED": 0}


def _scores(names: Names) -> dict[str, float | None]:
    metrics = names["result"][1].overall_eval_metric_results
    # The others only inform, and hold such things as a count of tokens.
    return {each.metric_name: each.score for each in metrics if each.eval_status.name in _SCORES}


HOOKS = (
    # ADK judges once every case has run, so no case can keep money for its judge.
    Hook(
        f"{_SERVICE}._perform_inference_single_eval_item",
        lane="agent",
        case=("eval_set_id", "eval_case.eval_id"),
        trial=lambda names: names["repetition_index"] + 1,
        error=lambda names: names["result"].status.name == "FAILURE",
        hands_over="result",
    ),
    Hook(
        f"{_SERVICE}._evaluate_single_inference_result",
        lane="judge",
        case=("inference_result.eval_set_id", "inference_result.eval_case_id"),
        takes_over="inference_result",
        score=lambda names: _SCORES.get(names["result"][1].final_eval_status.name),
        scores=_scores,
    ),
    Hook(f"{_SIMULATOR}.get_next_user_message", lane="synthetic_user"),
)
