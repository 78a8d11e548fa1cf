"""The hooks for ragas. A case is a row of an experiment, or a sample that `evaluate` is given."""

from __future__ import annotations

from lanemeter_client.hooks import Hook, Names
from lanemeter_client.hooks.paths import id_of, id_of_row, number_of


def _row(names: Names) -> str | None:
    return id_of_row(names["args"][0]) if names["args"] else None


def _score_column(names: Names) -> float | None:
    """ragas has no headline score, so this is the column that its own examples use."""
    row = names["result"]
    return number_of(row.get("score") if isinstance(row, dict) else getattr(row, "score", None))


def _metric_score(names: Names) -> dict[str, object]:
    return {names["self"].name: getattr(names["result"], "value", None)}


def _sample(names: Names) -> str | None:
    """Only `evaluate`, which will say how the case went, passes callbacks as a rule."""
    return _question(names["sample"]) if names["callbacks"] else None


def _question(sample: object) -> str:
    return id_of(getattr(sample, "user_input", None) or sample)


def _scored_samples(names: Names) -> list[object]:
    result = names["result"]  # an executor, if the caller asked to run it
    return list(zip(result.dataset.samples, result.scores)) if hasattr(result, "scores") else []


HOOKS = (
    Hook(
        "ragas.experiment:ExperimentWrapper.arun",
        arm=lambda names: names["name"] or names["self"].__name__,
        case_count=lambda names: len(names["dataset"]),
    ),
    Hook("ragas.experiment:ExperimentWrapper.__call__", "agent", case=_row, score=_score_column),
    Hook("ragas.metrics.base:SimpleBaseMetric.score", lane="judge", scores=_metric_score),
    Hook("ragas.metrics.base:SimpleBaseMetric.ascore", lane="judge", scores=_metric_score),
    Hook("ragas.metrics.base:SingleTurnMetric.single_turn_score", lane="judge"),
    Hook("ragas.metrics.base:MultiTurnMetric.multi_turn_score", lane="judge"),
    *(
        Hook(method, lane="judge", case=_sample, hands_over="sample", takes_over="sample")
        for method in (
            "ragas.metrics.base:SingleTurnMetric.single_turn_ascore",
            "ragas.metrics.base:MultiTurnMetric.multi_turn_ascore",
        )
    ),
    Hook(
        "ragas.evaluation:aevaluate",
        case_count=lambda names: len(names["dataset"]),
        each=_scored_samples,
        takes_over="item[0]",
        case=lambda names: _question(names["item"][0]),
        score=lambda names: next(iter(names["item"][1].values()), None),
        scores=lambda names: names["item"][1],
    ),
)
