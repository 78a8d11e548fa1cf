"""Buckets: the runs, cases and UTC windows that spend is summed over.

Every call is summed into one bucket of each kind, whatever budgets exist. That is why a budget
that is added, renamed or changed counts earlier spend.

A balance is one lane's part of one bucket. It always equals the sum of `balance_of` over its calls.
"""

from collections.abc import Mapping
from datetime import timedelta
from functools import lru_cache
from typing import Literal, NamedTuple, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from lanemeter.calls import HOUR_US, Call, to_datetime, to_us
from lanemeter.cases import implied_arm, show_case
from lanemeter.money import Unit

Per = Literal["total", "run", "case", "hour", "day", "week", "month"]
WINDOWS: tuple[Per, ...] = ("hour", "day", "week", "month")

Key = TypeVar("Key")


class Bucket(NamedTuple):
    """Calls whose spend is summed. Those with no run or case id share the bucket that has None."""

    per: Per
    run: str | None = None
    case: str | None = None
    window: str | None = None  # when it starts: 2026-03-31T14, 2026-03-31 or 2026-03
    arm: str = ""  # of the case

    @property
    def stored_name(self) -> str:
        """The bucket's key in the ledger and in the ids of alerts. Its form must never change."""
        if self.per == "run":
            return f"run:{self.run or ''}"
        if self.per == "case":
            name = f"case:{self.run or ''}\t{self.case or ''}"  # an id never holds a tab
            return f"{name}\t{self.arm}" if self.arm else name
        if self.per == "total":
            return "total"
        return f"{self.per}:{self.window}"


TOTAL = Bucket("total")


def case_bucket(call: Call) -> Bucket:
    return Bucket("case", call.run, call.case, None, call.arm if call.case else "")


class _Window(NamedTuple):
    bucket: Bucket
    start_us: int
    end_us: int


@lru_cache(maxsize=64)
def _window(per: Per, hour: int) -> _Window:
    start = to_datetime(hour * HOUR_US)
    if per == "hour":
        end = start + timedelta(hours=1)
        label = f"{start:%Y-%m-%dT%H}"
    elif per == "day":
        start = start.replace(hour=0)
        end = start + timedelta(days=1)
        label = f"{start:%Y-%m-%d}"
    elif per == "week":
        start = start.replace(hour=0) - timedelta(days=start.weekday())
        end = start + timedelta(days=7)
        label = f"{start:%Y-%m-%d}"
    else:
        start = start.replace(day=1, hour=0)
        end = (start + timedelta(days=32)).replace(day=1)
        label = f"{start:%Y-%m}"
    return _Window(Bucket(per, window=label), to_us(start), to_us(end))


def window_us(per: Per, at_us: int) -> tuple[int, int] | None:
    """Return the start and end of the window around a time, or None if `per` never resets."""
    if per not in WINDOWS:
        return None
    window = _window(per, at_us // HOUR_US)
    return window.start_us, window.end_us


def bucket_of(per: Per, run: str | None, case: str | None, at_us: int) -> Bucket:
    """Return the bucket of this kind for a run, a case with no arm and a time."""
    if per == "run":
        return Bucket("run", run)
    if per == "case":
        return Bucket("case", run, case)
    if per == "total":
        return TOTAL
    return _window(per, at_us // HOUR_US).bucket


def bucket_of_call(per: Per, call: Call, at_us: int) -> Bucket:
    """Return the bucket of this kind that a call falls in, if it starts at this time."""
    return case_bucket(call) if per == "case" else bucket_of(per, call.run, None, at_us)


@lru_cache(maxsize=64)
def shared_buckets(hour: int) -> tuple[Bucket, ...]:
    """Return the buckets that every call in this hour (since the epoch) falls in."""
    return (TOTAL, *(_window(per, hour).bucket for per in WINDOWS))


def show_bucket(bucket: Bucket) -> str:
    run = bucket.run or "(no run)"
    if bucket.per == "case":
        return f"{run} / {show_case(bucket.case or '(no case)', bucket.arm)}"
    if bucket.per == "run":
        return run
    return bucket.window or "total"


class Balance(Struct, gc=False):
    """One lane's part of one bucket."""

    cost_nanousd: int = 0
    estimated_nanousd: int = 0
    tokens: int = 0  # estimates included
    calls: int = 0  # forwarded and no longer pending
    unknown: int = 0  # calls whose cost is unknown
    refused: int = 0
    held_nanousd: int = 0
    held_tokens: int = 0
    held_calls: int = 0
    held_probes: int = 0
    last_us: int = 0  # when a call last started or ended

    def add(self, other: "Balance", sign: int = 1) -> None:
        self.cost_nanousd += sign * other.cost_nanousd
        self.estimated_nanousd += sign * other.estimated_nanousd
        self.tokens += sign * other.tokens
        self.calls += sign * other.calls
        self.unknown += sign * other.unknown
        self.refused += sign * other.refused
        self.held_nanousd += sign * other.held_nanousd
        self.held_tokens += sign * other.held_tokens
        self.held_calls += sign * other.held_calls
        self.held_probes += sign * other.held_probes
        if other.last_us > self.last_us:
            self.last_us = other.last_us

    def spent(self, unit: Unit) -> int:
        if unit == "usd":
            return self.cost_nanousd + self.estimated_nanousd
        if unit == "tokens":
            return self.tokens
        return self.calls

    def held(self, unit: Unit) -> int:
        if unit == "usd":
            return self.held_nanousd
        if unit == "tokens":
            return self.held_tokens
        return self.held_calls


def balance_of(call: Call) -> Balance:
    """Return what one call adds to each of its buckets."""
    if call.outcome == "pending":
        return Balance(
            held_nanousd=call.hold_nanousd or 0,
            held_tokens=call.hold_tokens,
            held_calls=1,
            held_probes=int(call.probe),
            last_us=call.started_us,
        )
    if call.outcome == "refused":
        return Balance(refused=1, last_us=call.started_us)
    tokens = call.estimated_tokens
    if tokens is None:
        tokens = call.usage.tokens
    return Balance(
        cost_nanousd=call.cost_nanousd or 0,
        estimated_nanousd=call.estimated_nanousd or 0,
        tokens=tokens,
        calls=1,
        unknown=int(call.cost_nanousd is None),
        last_us=call.started_us + int((call.duration_ms or 0) * 1000),
    )


def add_balance(balances: dict[Key, Balance], key: Key, amount: Balance) -> None:
    """Add to one of several balances, which is created if it is missing."""
    balance = balances.get(key)
    if balance is None:
        balances[key] = replace(amount)
    else:
        balance.add(amount)


def joined_cases(
    buckets: Mapping[Bucket, dict[str, Balance]],
) -> dict[Bucket, dict[str, Balance]]:
    """Return these balances, with each id's calls that name no arm moved to their `implied_arm`."""
    in_arms: dict[Bucket, dict[str, dict[str, Balance]]] = {}
    for case, lanes in buckets.items():
        if case.arm and lanes and (part := case._replace(arm="")) in buckets:
            in_arms.setdefault(part, {"": buckets[part]})[case.arm] = lanes
    joined = dict(buckets)
    for part, lanes_by_arm in in_arms.items():
        if arm := implied_arm(lanes_by_arm):
            joined[part._replace(arm=arm)] = lanes_by_arm[arm] | joined.pop(part)
    return joined
