"""Figures as reports give them: exact in records, and rounded for people by `show_*`."""

from collections.abc import Callable
from decimal import Decimal
from typing import NamedTuple, TypedDict

from lanemeter.calls import to_datetime
from lanemeter.ledger.selection import Selection
from lanemeter.money import Unit, exact_amount, show_usd, to_nanousd
from lanemeter.reports.tally import Figure, Tally

NO_CALLS = "no calls seen"
MAX_LISTED = 5  # notes of one kind


class CostRecord(TypedDict):
    """The figures that add across lanes. `cost_usd` is the known part."""

    calls: int
    refused: int
    failed: int
    interrupted: int
    pending: int
    unpriced: int
    unmeasured: int
    cost_usd: Decimal | None
    estimated_usd: Decimal | None
    cost_is_complete: bool


class UsageRecord(CostRecord):
    """The figures of one lane. Tokens never add across lanes."""

    input_tokens: int | None
    cache_read_tokens: int | None
    cache_write_tokens: int | None
    output_tokens: int | None
    reasoning_tokens: int | None
    tokens_are_complete: bool


class LaneRecord(UsageRecord):
    lane: str


class _Exact(Decimal):
    """A Decimal that prints as 0.0000001, where a plain one gives 1E-7."""

    def __str__(self) -> str:
        return format(self, "f")


class Note(NamedTuple):
    """A sentence, and perhaps a command or a configuration entry that acts on it."""

    text: str
    to_paste: str = ""


# For records


def cost_record(tally: Tally) -> CostRecord:
    return {
        "calls": tally.calls,
        "refused": tally.refused,
        "failed": tally.failed,
        "interrupted": tally.interrupted,
        "pending": tally.pending,
        "unpriced": tally.unpriced,
        "unmeasured": tally.unmeasured,
        "cost_usd": dollars(tally.cost.known),
        "estimated_usd": dollars(tally.estimated_nanousd),
        "cost_is_complete": tally.cost.is_exact,
    }


def usage_record(tally: Tally) -> UsageRecord:
    return {
        **cost_record(tally),
        "input_tokens": tally.input_tokens,
        "cache_read_tokens": tally.cache_read_tokens,
        "cache_write_tokens": tally.cache_write_tokens,
        "output_tokens": tally.output_tokens,
        "reasoning_tokens": tally.reasoning_tokens,
        "tokens_are_complete": not tally.uncounted,
    }


def amount(unit: Unit, count: int) -> Decimal:
    """Return an amount as records carry it: exact, and in dollars if it is money."""
    return _Exact(exact_amount(unit, count))


def dollars(nanousd: int | None) -> Decimal | None:
    return None if nanousd is None else amount("usd", nanousd)


def timestamp(at_us: int) -> str:
    return f"{to_datetime(at_us):%Y-%m-%dT%H:%M:%S.%fZ}"


# For people


def show_figure(figure: Figure, show: Callable[[int], str] = show_usd) -> str:
    """Return `$1.20`, `≥ $1.20`, `unknown`, or `-` where there is nothing to measure."""
    if figure.known is None:
        return "-" if figure.is_exact else "unknown"
    if figure.is_exact:
        return show(figure.known)
    return f"≥ {show(figure.known)}"


def show_dollars(usd: Decimal | None, *, is_complete: bool = True) -> str:
    """Show an amount from a record, as `show_figure` does."""
    nanousd = None if usd is None else to_nanousd(usd)
    return show_figure(Figure.of(nanousd, is_exact=is_complete))


def show_cost(tally: Tally) -> str:
    """Show a cost. A cost of nothing says why where it can, so that it never reads as cheap."""
    if tally.bypassed:
        return show_figure(tally.cost)
    if not tally.calls:
        return "refused" if tally.refused else NO_CALLS
    if tally.cost.known == 0 and tally.plan:
        return "plan"
    if tally.cost.known == 0 and tally.free:
        return "free"
    return show_figure(tally.cost)


def show_balance(tally: Tally) -> str:
    """Show a cost from balances, which cannot tell whether calls were free, on a plan or failed."""
    if tally.calls and tally.cost.known == 0:
        return "no charge"
    return show_cost(tally)


def show_count(count: float) -> str:
    """Show a count exactly below a million, and shortened above."""
    for size, suffix in ((10**9, "B"), (10**6, "M")):
        if count >= size:
            return f"{count / size:,.2f}{suffix}"
    return f"{count:,.0f}"


def show_tokens(count: int | None, *, is_complete: bool) -> str:
    return show_figure(Figure.of(count, is_exact=is_complete), show_count)


def show_share(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def show_score(score: float | None) -> str:
    if score is None:
        return "-"
    if 100 <= abs(score) < 10**9:
        return f"{score:,.1f}".removesuffix(".0")
    shown = f"{score:.3g}"
    if float(shown).is_integer() and float(shown) != score:
        return f"{score:.8g}"  # 0.9996 is not solved, and must not read as 1
    return shown


def show_arm(arm: str | None) -> str:
    return arm or "(no arm)"


def show_ms(ms: float | None) -> str:
    if ms is None:
        return "-"
    if ms < 1000:
        return f"{ms:.0f} ms"
    return f"{ms / 1000:,.1f} s"


def show_seconds(seconds: float) -> str:
    """Show a duration in the largest unit that it has two of."""
    for size, unit in ((86_400, "d"), (3600, "h"), (60, "min")):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    if seconds < 2:
        return f"{seconds:.1f} s"
    return f"{seconds:.0f} s"


def show_span(started_us: int, ended_us: int) -> str:
    start = to_datetime(started_us)
    end = to_datetime(ended_us)
    end_day = "" if end.date() == start.date() else f"{end:%Y-%m-%d} "
    return f"{start:%Y-%m-%d %H:%M:%S} to {end_day}{end:%H:%M:%S} UTC"


def show_selection(selection: Selection) -> str:
    """Return words such as "run r1, from 2026-03-01 00:00:00 UTC", or "" if nothing is filtered."""
    names = {"run": selection.run, "case": selection.case}
    names |= {"arm": selection.arm, "lane": selection.lane}
    times = {"from": selection.since_us, "before": selection.until_us}
    parts = [f"{label} {name}" for label, name in names.items() if name is not None]
    for label, at_us in times.items():
        if at_us is not None:
            parts.append(f"{label} {to_datetime(at_us):%Y-%m-%d %H:%M:%S} UTC")
    return ", ".join(parts)
