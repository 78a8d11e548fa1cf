"""The hooks for Braintrust. A case is a row of the data, and its score is the first scorer's."""

from __future__ import annotations

from lanemeter_client.hooks import Hook, Names
from lanemeter_client.hooks.paths import id_of

_RUNNER = "braintrust.framework:_run_evaluator_internal_impl"


def _case(names: Names) -> str:
    datum = names["datum"]
    fields = datum if isinstance(datum, dict) else vars(datum)
    return id_of(fields.get("id") or [fields["input"]])  # in a list, one word is a digest too


HOOKS = (
    Hook(
        f"{_RUNNER}.run_evaluator_task",
        lane="agent",
        case=_case,
        arm=lambda names: names["evaluator"].experiment_name or names["evaluator"].eval_name,
        trial=lambda names: names["trial_index"] + 1,
        score=lambda names: next(iter(names["result"].scores.values()), None),
        scores=lambda names: names["result"].scores,
        error=lambda names: names["result"].error or "scorer_errors" in names["result"].metadata,
    ),
    Hook(f"{_RUNNER}.await_or_run_scorer", lane="judge"),
    Hook(f"{_RUNNER}.await_or_run_classifier", lane="judge"),
)
