"""One case's calls as a Harbor trajectory (ATIF) that has metrics and no text."""

from collections.abc import Mapping, Sequence

from lanemeter.calls import Call
from lanemeter.money import NANO
from lanemeter.reports.tally import Tally, tally_of

_NOTES = (
    "Metered by lanemeter, which keeps no text: each step is one model call, with an empty message."
)


def trajectory(calls: Sequence[Call], case: Mapping[str, object]) -> dict[str, object] | None:
    """Return the trajectory of one lane of one case, from its calls, oldest first.

    The fields of the `case` go in `extra`. It is None if no call reached a model, since ATIF needs
    a step.
    """
    served = [call for call in calls if call.cost_basis != "unbilled"]
    if not served:
        return None
    first = calls[0]
    total = tally_of(calls)
    final_metrics = _metrics(total, {"refused": total.refused}, prefix="total_")
    return {
        "schema_version": "ATIF-v1.8",
        "session_id": first.case,
        "agent": {"name": first.lane, "version": "unknown", "model_name": served[0].model},
        "steps": [_step(number, call) for number, call in enumerate(served, 1)],
        "final_metrics": {**final_metrics, "total_steps": len(served)},
        "notes": _NOTES,
        "extra": dict(case),
    }


def _step(number: int, call: Call) -> dict[str, object]:
    return {
        "step_id": number,
        "timestamp": call.started_at.isoformat(),
        "source": "agent",
        "model_name": call.model,
        "message": "",
        "llm_call_count": 1,
        "metrics": _metrics(tally_of([call]), {"cost_basis": call.cost_basis}),
        "extra": {"call_id": call.id, "response_id": call.response_id, "delivered": call.delivered},
    }


def _metrics(tally: Tally, extra: Mapping[str, object], prefix: str = "") -> dict[str, object]:
    """Return ATIF's metrics, which cannot say "at least".

    So a figure with an unknown part is null, and its known part goes in `extra`.
    """
    tokens = {
        f"{prefix}prompt_tokens": tally.input_tokens,
        f"{prefix}completion_tokens": tally.output_tokens,
        f"{prefix}cached_tokens": tally.cache_read_tokens,
    }
    cost = {f"{prefix}cost_usd": None if tally.cost.known is None else tally.cost.known / NANO}
    at_least: dict[str, float | None] = {}
    if tally.uncounted:
        at_least |= tokens
    if not tally.cost.is_exact:
        at_least |= cost
    return {
        **tokens,
        **cost,
        **dict.fromkeys(at_least),
        "extra": {
            "cache_write_tokens": tally.cache_write_tokens,
            "reasoning_tokens": tally.reasoning_tokens,
            **extra,
            "at_least": at_least,
        },
    }
