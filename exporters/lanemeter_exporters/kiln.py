"""One lane of one case as Kiln's `Usage`."""

from collections.abc import Mapping, Sequence

from lanemeter.calls import Call
from lanemeter.money import NANO
from lanemeter.reports.tally import Tally, tally_of


def usage_record(calls: Sequence[Call], case: Mapping[str, object]) -> dict[str, object]:
    """Return the `Usage` of some calls, beside the fields of their `case`.

    It cannot say "at least", so a figure with an unknown part is null, and its known part goes
    beside it.
    """
    tally = tally_of(calls)
    forwarded = [call for call in calls if call.outcome != "refused"]
    durations = [call.duration_ms for call in forwarded if call.duration_ms is not None]
    tokens = _tokens(tally)
    cost = {"cost": None if tally.cost.known is None else tally.cost.known / NANO}
    latency = {"total_llm_latency_ms": round(sum(durations)) if durations else None}

    at_least: dict[str, float | None] = {}
    if tally.uncounted:
        at_least |= tokens
    if not tally.cost.is_exact:
        at_least |= cost
    if len(durations) < len(forwarded):
        at_least |= latency
    return {
        **case,
        "lane": calls[0].lane,
        "calls": tally.calls,
        "refused": tally.refused,
        "usage": {**tokens, **cost, **latency, **dict.fromkeys(at_least)},
        "at_least": at_least,
    }


def _tokens(tally: Tally) -> dict[str, int | None]:
    total = None
    if tally.input_tokens is not None and tally.output_tokens is not None:
        total = tally.input_tokens + tally.output_tokens
    return {
        "input_tokens": tally.input_tokens,
        "output_tokens": tally.output_tokens,
        "total_tokens": total,
        "cached_tokens": tally.cache_read_tokens,
    }
