"""What the span of a call and the span of a case say.

Attributes follow the GenAI semantic conventions where those apply. An unknown figure is left out.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.trace import Link, SpanContext, SpanKind, Status, StatusCode, TraceFlags

from lanemeter.calls import Call, lane_order
from lanemeter.cases import case_trace, show_case
from lanemeter.money import NANO
from lanemeter.reports.cases import HARNESS_ERROR, Case, why_stopped
from lanemeter.reports.formatting import show_cost, show_score
from lanemeter.reports.tally import Tally
from lanemeter_client.names import sample_and_trial
from lanemeter_exporters.otel_source import Attributes, Source, error_type, without_unknowns

_SAMPLED = TraceFlags(TraceFlags.SAMPLED)
_SUCCEEDED = Status(StatusCode.UNSET)
_FAILED = Status(StatusCode.ERROR)


@dataclass(frozen=True, kw_only=True)
class CaseSpan:
    """A case as the ledger had it at one moment, and where its span goes."""

    case: Case
    trace_id: str
    span_id: str
    started_us: int
    ended_us: int
    # The scores that no earlier span has had as events. The headline's name is None.
    new_scores: Mapping[str | None, float] = field(default_factory=dict)
    updates: str | None = None  # the id of the case's first span, if this is a later one
    # Set if this trace has only the calls that named no arm, and the figures are in another.
    part_of: tuple[str, str] | None = None


@dataclass(frozen=True)
class SpanBuilder:
    source: Source
    ledger_id: str
    cache_write_attribute: str

    def span(self, record: Call | CaseSpan) -> ReadableSpan:
        return self._of_call(record) if isinstance(record, Call) else self._of_case(record)

    def _of_call(self, call: Call) -> ReadableSpan:
        trace_id = call.trace_id or call.id
        operation = self.source.operation_of(call.api)
        attributes: Attributes = {
            "gen_ai.operation.name": operation,
            **self.source.provider(call.provider),
            **self._identity(call.run, call.case, call.arm),
            **_call_attributes(call),
            **self._usage(call),
        }
        start_ns = call.started_us * 1000
        return ReadableSpan(
            name=f"{operation} {call.request_model or ''}".rstrip(),
            context=span_context(trace_id, call.id[-16:]),
            parent=_parent(trace_id, call.parent_span_id),
            resource=self.source.resource,
            attributes=without_unknowns(attributes),
            kind=SpanKind.CLIENT,
            status=_SUCCEEDED if call.outcome == "ok" else _FAILED,
            start_time=start_ns,
            end_time=start_ns + round((call.duration_ms or 0) * 1e6),
            instrumentation_scope=self.source.scope,
        )

    def _of_case(self, span: CaseSpan) -> ReadableSpan:
        case = span.case
        # Phoenix lists a span by these three, and shows the rest only once it is opened.
        attributes: Attributes = {
            "openinference.span.kind": "CHAIN",
            "input.value": " in ".join(filter(None, (show_case(case.name, case.arm), case.run))),
            "output.value": "calls that named no arm" if span.part_of else _summary(case),
            **self._identity(case.run, case.name, case.arm),
        }
        if span.part_of:
            name = "case part"
        else:
            name = "case update" if span.updates else "case"
            attributes |= _case_attributes(case)
        end_ns = span.ended_us * 1000
        return ReadableSpan(
            name=name,
            context=span_context(span.trace_id, span.span_id),
            parent=_parent(span.trace_id, span.updates),
            resource=self.source.resource,
            attributes=without_unknowns(attributes),
            events=[_evaluation(name, score, end_ns) for name, score in span.new_scores.items()],
            links=[Link(span_context(*span.part_of))] if span.part_of else [],
            status=_FAILED if attributes.get("error.type") else _SUCCEEDED,
            start_time=span.started_us * 1000,
            end_time=end_ns,
            instrumentation_scope=self.source.scope,
        )

    def _identity(self, run: str | None, case: str | None, arm: str) -> Attributes:
        attributes: Attributes = {"lanemeter.run": run, "lanemeter.arm": arm or None}
        if case:
            trace_id, _ = case_trace(self.ledger_id, run, case, arm)
            attributes["gen_ai.conversation.id"] = f"{case}@{trace_id[:16]}"
            attributes["lanemeter.case"] = case
            attributes["lanemeter.sample"], attributes["lanemeter.trial"] = sample_and_trial(case)
        return attributes

    def _usage(self, call: Call) -> Attributes:
        if not call.measured:  # a backend would add up a cut stream's counts as if they were final
            return {}
        usage = call.usage
        return {
            "gen_ai.usage.input_tokens": usage.input_tokens,
            "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens,
            self.cache_write_attribute: usage.cache_write_tokens,
            "gen_ai.usage.output_tokens": usage.output_tokens,
            "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
        }


def span_context(trace_id: str, span_id: str, *, is_remote: bool = False) -> SpanContext:
    return SpanContext(int(trace_id, 16), int(span_id, 16), is_remote, _SAMPLED)


def _parent(trace_id: str, span_id: str | None) -> SpanContext | None:
    return span_context(trace_id, span_id, is_remote=True) if span_id else None


def _call_attributes(call: Call) -> Attributes:
    attributes: Attributes = {
        "gen_ai.request.model": call.request_model,
        "gen_ai.request.max_tokens": call.output_cap,
        "gen_ai.response.id": call.response_id,
        "gen_ai.response.model": call.model if call.outcome == "ok" else None,
        "error.type": error_type(call),
        "lanemeter.call.id": call.id,
        "lanemeter.lane": call.lane,
        "metadata.lane": call.lane,  # Phoenix shows this as soon as a call is opened
        "lanemeter.outcome": call.outcome,
        "lanemeter.budget": call.budget,
        "lanemeter.cost.basis": call.cost_basis,
    }
    if call.finish_reason:
        attributes["gen_ai.response.finish_reasons"] = (call.finish_reason,)
    if call.streamed:
        attributes["gen_ai.request.stream"] = True
        if call.first_byte_ms is not None:
            attributes["gen_ai.response.time_to_first_chunk"] = call.first_byte_ms / 1000
    if call.cost_nanousd is not None:
        attributes["gen_ai.usage.cost"] = call.cost_nanousd / NANO
    if call.delivered is False:
        attributes["lanemeter.delivered"] = False
    if call.queued_ms >= 1:
        attributes["lanemeter.queued_ms"] = call.queued_ms
    for name, value in call.tags.items():
        attributes[f"lanemeter.tag.{name}"] = value
    return attributes


def _case_attributes(case: Case) -> Attributes:
    # A case that a budget or an outage ended has not failed.
    has_failed = any(stop.reason == HARNESS_ERROR for stop in case.stops)
    attributes: Attributes = {
        "lanemeter.ending": case.ending,
        "lanemeter.score": case.score,
        "error.type": HARNESS_ERROR if has_failed else None,
    }
    if case.lanes:  # otherwise its calls went elsewhere, and were not free
        attributes |= _figures("lanemeter", case.total)
    for lane, tally in case.lanes.items():
        attributes |= _figures(f"lanemeter.lanes.{lane}", tally)
    return attributes


def _figures(prefix: str, tally: Tally) -> Attributes:
    """Return calls and cost. A backend would add a `gen_ai.usage.cost` to the calls' own."""
    known, is_exact = tally.cost
    cost = "cost.usd" if is_exact else "cost.at_least_usd"
    return {
        f"{prefix}.calls": tally.calls,
        f"{prefix}.{cost}": None if known is None else known / NANO,
    }


def _summary(case: Case) -> str:
    """Return lines for people. A list of traces shows only the start, so cost and score lead."""
    score = "" if case.score is None else f"score {show_score(case.score)}"
    lanes = sorted(case.lanes, key=lane_order)
    lines = [
        filter(None, (show_cost(case.total), score, case.ending.replace("_", " "))),
        (f"{lane} {show_cost(case.lanes[lane])}" for lane in lanes),
        (f"{name} {show_score(each)}" for name, each in case.scores.items()),
    ]
    return "\n".join(filter(None, (*map(", ".join, lines), why_stopped(case.stops))))


def _evaluation(name: str | None, score: float, at_ns: int) -> Event:
    attributes: Attributes = {
        "gen_ai.evaluation.name": name or "score",
        "gen_ai.evaluation.score.value": score,
        "lanemeter.is_headline": name is None,
    }
    return Event("gen_ai.evaluation.result", without_unknowns(attributes), at_ns)
