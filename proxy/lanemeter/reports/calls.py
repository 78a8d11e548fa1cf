"""`lanemeter calls`: the ledger's rows, oldest first, printed as they are read."""

import heapq
from collections.abc import Iterator, Mapping
from datetime import datetime
from decimal import Decimal
from itertools import chain
from types import MappingProxyType
from typing import Annotated, Any, Literal, TypedDict

import msgspec
from rich.cells import cell_len, set_cell_size

from lanemeter.calls import Call, CostBasis, Outcome
from lanemeter.ledger.selection import Selection
from lanemeter.reports import terminal
from lanemeter.reports.context import Context, select
from lanemeter.reports.formatting import (
    NO_CALLS,
    dollars,
    show_count,
    show_dollars,
    show_tokens,
    timestamp,
)
from lanemeter.reports.options import (
    CaseFilter,
    LaneFilter,
    Option,
    RunFilter,
    SinceFilter,
    TopOption,
    UntilFilter,
    check_top,
)
from lanemeter.text import printable
from lanemeter_client.names import sample_and_trial

_FIXED_WIDTH = 61  # of all but the model, the run and the case
_UNIT_LABELS = MappingProxyType(
    {
        "images": "img",
        "characters": "char",
        "search_units": "srch",
        "pages": "page",
        "annotated_pages": "page",
    }
)


class CallRecord(TypedDict):
    """One ledger row."""

    id: str
    started_at: str
    lane: str
    run: str | None
    case: str | None
    tags: dict[str, str]
    key: str | None
    provider: str
    api: str
    request_model: str | None
    model: str | None
    streamed: bool
    outcome: Outcome
    reason: str | None
    budget: str | None
    status: int | None
    delivered: bool | None
    finish_reason: str | None
    input_tokens: int | None
    cache_read_tokens: int | None
    cache_write_tokens: int | None
    output_tokens: int | None
    reasoning_tokens: int | None
    usage_is_final: bool
    cost_usd: Decimal | None
    cost_basis: CostBasis | None
    price_source: str | None
    reported_cost_usd: Decimal | None
    estimated_usd: Decimal | None
    estimated_tokens: int | None
    hold_usd: Decimal | None
    queued_ms: float
    first_byte_ms: float | None
    duration_ms: float | None
    response_id: str | None
    trace_id: str | None
    raw_usage: Any
    units: dict[str, int]
    tier: str | None
    arm: str | None
    sample: str | None
    trial: int | None


def list_calls(
    context: Context, selection: Selection, top: int | None = None
) -> Iterator[CallRecord]:
    """Return the calls, oldest first, or only the `top` most expensive, in that order."""
    check_top(top)
    calls = context.ledger.calls(selection)
    return map(_call_record, calls if top is None else heapq.nlargest(top, calls, key=cost_order))


def cost_order(call: Call) -> tuple[int, bool]:
    """Return a sort key by known cost. A call of unknown cost ranks above one that cost nothing."""
    return call.cost_nanousd or 0, call.cost_nanousd is None


def command(
    context: Context,
    form: Annotated[
        Literal["table", "jsonl", "csv"], Option(help="The table is a summary.", flag="--format")
    ] = "table",
    run: RunFilter = None,
    case: CaseFilter = None,
    lane: LaneFilter = None,
    since: SinceFilter = None,
    until: UntilFilter = None,
    top: TopOption = None,
) -> None:
    """List calls, oldest first. With --top, the most expensive come first."""
    selection = select(context, run=run, case=case, lane=lane, since=since, until=until)
    calls = list_calls(context, selection, top)
    if form == "jsonl":
        for call in calls:
            terminal.print_json_line(call)
    elif form == "csv":
        terminal.print_csv(list(CallRecord.__annotations__), calls)
    else:
        _print_table(calls)


def _call_record(call: Call) -> CallRecord:
    usage = call.usage
    sample, trial = sample_and_trial(call.case) if call.case else (None, None)
    return {
        "id": call.id,
        "started_at": timestamp(call.started_us),
        "lane": call.lane,
        "run": call.run,
        "case": call.case,
        "tags": call.tags,
        "key": call.key_name,
        "provider": call.provider,
        "api": call.api,
        "request_model": call.request_model,
        "model": call.model,
        "streamed": call.streamed,
        "outcome": call.outcome,
        "reason": call.reason,
        "budget": call.budget,
        "status": call.status,
        "delivered": call.delivered,
        "finish_reason": call.finish_reason,
        "input_tokens": usage.input_tokens,
        "cache_read_tokens": usage.cache_read_tokens,
        "cache_write_tokens": usage.cache_write_tokens,
        "output_tokens": usage.output_tokens,
        "reasoning_tokens": usage.reasoning_tokens,
        "usage_is_final": call.measured,
        "cost_usd": dollars(call.cost_nanousd),
        "cost_basis": call.cost_basis,
        "price_source": call.price_source,
        "reported_cost_usd": dollars(usage.reported_nanousd),
        "estimated_usd": dollars(call.estimated_nanousd),
        "estimated_tokens": call.estimated_tokens,
        "hold_usd": dollars(call.hold_nanousd),
        "queued_ms": call.queued_ms,
        "first_byte_ms": call.first_byte_ms,
        "duration_ms": call.duration_ms,
        "response_id": call.response_id,
        "trace_id": call.trace_id,
        "raw_usage": _as_written(call.raw_usage) if call.raw_usage else None,
        "units": dict(usage.details.units),
        "tier": usage.details.tier,
        "arm": call.arm or None,
        "sample": sample,
        "trial": trial,
    }


def _as_written(document: str) -> msgspec.Raw:
    """Pass JSON through as text, so that no figure is rounded. Only its line breaks go."""
    return msgspec.Raw(msgspec.json.format(document, indent=-1))


def _print_table(calls: Iterator[CallRecord]) -> None:
    """Print each line as its call is read, which is why the columns have fixed widths."""
    first = next(calls, None)
    if first is None:
        print(NO_CALLS)
        return
    width = terminal.table_width()
    model_width = max(8, min(32, width - _FIXED_WIDTH))
    ids_width = min(60, width - _FIXED_WIDTH - model_width - 1)
    header = ("Started (UTC)", "Lane", "Model", "Run", "case", "Input", "Output", "Cost")
    lines = chain([header], map(_cells, chain([first], calls)))
    for started, lane, model, run, case, inputs, outputs, cost in lines:
        names = [_fit(lane, 14), _fit(model, model_width)]
        if ids_width >= 10:
            names.append(_fit_ids(run, case, ids_width))
        print(f"{started:<14} {' '.join(names)} {inputs:>9} {outputs:>7} {cost:>12}")


def _cells(call: CallRecord) -> tuple[str, ...]:
    return (
        f"{datetime.fromisoformat(call['started_at']):%m-%d %H:%M:%S}",
        call["lane"],
        call["model"] or "-",
        call["run"] or "-",
        call["case"] or "-",
        *_usage(call),
        _cost(call),
    )


def _fit(name: str, width: int) -> str:
    """Pad a name, or cut out its middle, since long names often differ only at their ends."""
    name = printable(name)
    room = width - cell_len(name)
    if room >= 0 or not terminal.is_sized():  # a script needs the whole name
        return name + " " * room
    start = set_cell_size(name, (width - 1) // 2)
    end = set_cell_size(name[::-1], width // 2)[::-1]
    return f"{start}…{end}"


def _fit_ids(run: str, case: str, width: int) -> str:
    """Fit "run / case", so that each keeps its end."""
    room = width - len(" / ")
    run = _fit(run, max(room // 2, room - cell_len(printable(case)))).rstrip()
    return f"{run} / {_fit(case, room - cell_len(run))}"


def _usage(call: CallRecord) -> tuple[str, str]:
    """Return input and output in tokens. Another unit takes the place of a missing count."""
    if call["outcome"] == "refused" or call["cost_basis"] == "unbilled":
        return "-", "-"
    inputs = show_tokens(call["input_tokens"], is_complete=call["usage_is_final"])
    outputs = show_tokens(call["output_tokens"], is_complete=call["usage_is_final"])
    units = call["units"]
    if "images" in units and call["output_tokens"] is None:
        return inputs, _show_units(units)
    if units and call["input_tokens"] is None:
        return _show_units(units), outputs
    return inputs, outputs


def _show_units(units: Mapping[str, int]) -> str:
    unit, count = next(iter(units.items()))
    if unit == "audio_ms":
        return f"{count / 1000:,.1f} s"
    return f"{show_count(count)} {_UNIT_LABELS.get(unit, unit)}"


def _cost(call: CallRecord) -> str:
    usd = call["cost_usd"]
    if call["outcome"] == "ok":
        if call["cost_basis"] in ("plan", "free"):
            return str(call["cost_basis"])
        return show_dollars(usd, is_complete=usd is not None)
    if usd:
        return f"{show_dollars(usd)} failed"
    if call["outcome"] == "failed" and call["status"]:
        return f"failed {call['status']}"
    return call["outcome"]
