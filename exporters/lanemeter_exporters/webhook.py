"""`[[alerts]]`: a post when a bucket crosses a threshold, or a budget pauses.

A notice is claimed in the ledger before it is posted, so only one process posts it, once. A post
that fails gives its claims back and is tried again, by this process or the next one to start.
A webhook's URL is a secret, so no message or log line contains it.
"""

import asyncio
import hashlib
import html
import json
import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Protocol

import aiohttp
from yarl import URL

from lanemeter.budgets.balances import Bucket, bucket_of_call, window_us
from lanemeter.budgets.limits import Budget, BudgetStatus, Pause
from lanemeter.calls import HOUR_US, Call, to_datetime
from lanemeter.cases import show_case
from lanemeter.config.settings import Alert
from lanemeter.errors import UserError
from lanemeter.money import exact_amount, show_amount
from lanemeter.state import ProxyState

log = logging.getLogger("lanemeter.alerts")

CHECK_SECONDS = 1.0
GAP_SECONDS = 1.0  # between posts to one URL, as Slack takes one a second
MAX_RETRY_SECONDS = 60.0
MAX_RETRY_AFTER_SECONDS = 3600.0
# How far back a starting process looks for runs and cases whose alerts were never posted.
CATCH_UP_US = 24 * HOUR_US
MAX_SEPARATE_POSTS = 3  # more notices than this at once are combined
MAX_NOTICES_PER_POST = 200
MAX_LINES = 10  # in the text of a combined post

BudgetBucket = tuple[str, Bucket]  # a budget's name, and one of its buckets


class AlertLedger(Protocol):
    """What a webhook needs of the ledger. Its coroutines may raise UserError."""

    def now_us(self) -> int: ...

    async def statuses(
        self, budgets: Sequence[Budget], at_us: int, since_us: int
    ) -> Sequence[BudgetStatus]:
        """Return the statuses at `at_us`, leaving out runs and cases idle since `since_us`."""

    async def claim(self, keys: Sequence[str]) -> set[str]:
        """Claim the keys that no process has claimed yet, and return them."""

    async def release(self, keys: Sequence[str]) -> None: ...


@dataclass(frozen=True)
class Notice:
    """One piece of news about a budget."""

    identity: list[object]  # the same in every process, so that one of them posts it, once
    text: str  # for people
    fields: dict[str, object]  # for the post's `lanemeter` object
    urgency: float  # a combined post leads with the highest


class Receiver:
    """A webhook's URL and its rate limit, shared by the `[[alerts]]` entries that name it."""

    def __init__(self, url: URL) -> None:
        self.url = url  # a secret
        self._ready_at = 0.0

    @property
    def seconds_until_ready(self) -> float:
        return max(0.0, self._ready_at - time.monotonic())

    async def wait_until_ready(self) -> None:
        while self.seconds_until_ready:  # noqa: ASYNC110 - another entry may have posted meanwhile
            await asyncio.sleep(self.seconds_until_ready)

    async def post(self, session: aiohttp.ClientSession, body: Mapping[str, object]) -> None:
        """Post the body. Raise UserError unless the webhook accepts it."""
        await self.wait_until_ready()
        self._delay_next_post(GAP_SECONDS)
        try:
            async with session.post(self.url, json=body, allow_redirects=False) as reply:
                retry_after = reply.headers.get("Retry-After", "")
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            # The error's text may contain the URL.
            raise UserError(f"cannot reach the webhook ({type(error).__name__})") from None
        self._delay_next_post(max(GAP_SECONDS, retry_after_seconds(retry_after, time.time())))
        if reply.status >= 300:
            raise UserError(f"the webhook answered {reply.status}")

    def _delay_next_post(self, seconds: float) -> None:
        self._ready_at = max(self._ready_at, time.monotonic() + seconds)


class Webhook:
    """The exporter for one `[[alerts]]` entry. `export` only notes what `watch` must check."""

    def __init__(
        self,
        name: str,
        receiver: Receiver,
        *,
        thresholds: Sequence[float],
        budgets: Sequence[Budget],
        ledger: AlertLedger,
        state: ProxyState,
    ) -> None:
        self.name = name
        self.failures = 0
        self._receiver = receiver
        self._thresholds = sorted(set(thresholds))
        self._budgets = {budget.name: budget for budget in budgets}
        self._ledger = ledger
        self._state = state
        # For each hour, the earliest start of a call that has ended since the last check.
        # Past hours matter because a call can end after its budget's window has.
        self._due = {ledger.now_us() // HOUR_US: ledger.now_us() - CATCH_UP_US}
        # Buckets of strict budgets that have refused a call, which happens below 100%.
        self._refused: set[BudgetBucket] = set()
        # Keys that some process has posted. Knowing them saves a ledger write at each check.
        self._posted: set[str] = set()
        # Keys that we have claimed and not posted. They stay here if releasing them fails too.
        self._claimed: set[str] = set()

    def export(self, call: Call) -> None:
        self._check_later(call.started_us // HOUR_US, call.started_us)
        if call.reason == "budget_exceeded":
            budget = self._budgets.get(call.budget or "")
            if budget and budget.strict:
                bucket = bucket_of_call(budget.per, call, call.started_us)
                self._refused.add((budget.name, bucket))

    def export_late(self, call: Call) -> None:
        self.export(call)

    async def watch(self, session: aiohttp.ClientSession, stopping: asyncio.Event) -> None:
        """Check until told to stop, and then once more."""
        failing = False
        interval = CHECK_SECONDS
        last = False
        while not last:
            with suppress(TimeoutError):
                await asyncio.wait_for(
                    stopping.wait(), max(interval, self._receiver.seconds_until_ready)
                )
            last = stopping.is_set()
            try:
                await self._check(session)
            except Exception as error:  # noqa: BLE001 - the watch must outlive any failure, which is counted
                self.failures += 1
                if last or not failing:
                    self._log_failure(error, last=last)
                failing = True
                interval = min(interval * 2, MAX_RETRY_SECONDS)
            else:
                failing = False
                interval = CHECK_SECONDS

    def _log_failure(self, error: Exception, *, last: bool) -> None:
        # The text of any other error may contain the URL, which is a secret.
        cause = error if isinstance(error, UserError) else type(error)
        then = "The next proxy to start will try again" if last else "Retrying"
        log.warning("%s: %s. %s.", self.name, cause, then)

    def _check_later(self, hour: int, since_us: int) -> None:
        self._due[hour] = min(since_us, self._due.get(hour, since_us))

    async def _check(self, session: aiohttp.ClientSession) -> None:
        due = self._due
        # While a finished call is not in the ledger yet, its hour stays due.
        self._due = dict(due) if self._state.unsettled else {}
        # A refusal that comes during the read is left for the next check, which has newer figures.
        refused = set(self._refused)
        try:
            statuses = await self._statuses(due)
            notices = self._notices(statuses, refused)
            unposted = {key: notices[key] for key in notices if key not in self._posted}
            await self._deliver(session, unposted)
        except Exception:
            for hour, since_us in due.items():
                self._check_later(hour, since_us)
            raise
        if due:
            self._posted &= notices.keys()
        seen = {(each.budget.name, each.bucket) for found in statuses.values() for each in found}
        self._refused -= refused & seen

    async def _statuses(self, due: Mapping[int, int]) -> dict[int, Sequence[BudgetStatus]]:
        """Return the statuses by the time that they are for: now, or the end of an earlier hour."""
        statuses = {}
        for hour, since_us in sorted(due.items()):
            at_us = min(self._ledger.now_us(), (hour + 1) * HOUR_US - 1)
            statuses[at_us] = await self._ledger.statuses(
                list(self._budgets.values()), at_us, since_us
            )
        return statuses

    def _notices(
        self, statuses: Mapping[int, Sequence[BudgetStatus]], refused: set[BudgetBucket]
    ) -> dict[str, Notice]:
        """Return every notice that applies now, by its key in the ledger."""
        notices: list[Notice] = []
        for at_us, found in statuses.items():
            notices += self._threshold_notices(found, at_us, refused)
        for pause in self._state.pauses:
            if pause.budget in self._budgets:
                notices.append(
                    _pause_notice(self._budgets[pause.budget], pause, self._ledger.now_us())
                )
        return {self._key(notice): notice for notice in notices}

    def _key(self, notice: Notice) -> str:
        identity = json.dumps([str(self._receiver.url), *notice.identity])
        return hashlib.sha256(identity.encode()).hexdigest()

    def _threshold_notices(
        self, statuses: Sequence[BudgetStatus], at_us: int, refused: set[BudgetBucket]
    ) -> Iterator[Notice]:
        buckets: dict[BudgetBucket, list[BudgetStatus]] = defaultdict(list)
        for each in statuses:
            # A limit that follows the median case is not enforced until there is a median.
            awaits_median = each.blocks != each.budget.blocks
            if each.balance.last_us and not awaits_median:
                buckets[each.budget.name, each.bucket].append(each)
        for budget_bucket, limits in buckets.items():
            fullest = max(limits, key=lambda each: each.share)
            for threshold in self._thresholds:
                if fullest.share >= threshold or (threshold == 1 and budget_bucket in refused):
                    yield _threshold_notice(limits, fullest, threshold, at_us)

    async def _deliver(
        self, session: aiohttp.ClientSession, unposted: Mapping[str, Notice]
    ) -> None:
        keys = list(unposted)
        per_post = MAX_NOTICES_PER_POST if len(keys) > MAX_SEPARATE_POSTS else 1
        for start in range(0, len(keys), per_post):
            group = keys[start : start + per_post]
            await self._post(session, {key: unposted[key] for key in group})
            self._posted.update(group)

    async def _post(self, session: aiohttp.ClientSession, notices: Mapping[str, Notice]) -> None:
        # Wait before claiming, so that a process that is killed meanwhile takes no claim with it.
        await self._receiver.wait_until_ready()
        self._claimed |= await self._ledger.claim(
            [key for key in notices if key not in self._claimed]
        )
        ours = [key for key in notices if key in self._claimed]
        if not ours:
            return
        posted = False
        try:
            await self._receiver.post(session, _post_body([notices[key] for key in ours]))
            posted = True
        finally:
            if not posted:
                await self._ledger.release(ours)
            self._claimed.difference_update(ours)


def webhook_url(alert: Alert, name: str, environ: Mapping[str, str]) -> URL:
    text = alert.url or environ.get(alert.url_env or "", "").strip()
    if not text:
        raise UserError(
            f"{name}: set the environment variable {alert.url_env} to the webhook's URL"
        )
    with suppress(ValueError):
        url = URL(text)
        if url.scheme in ("http", "https") and url.host:
            return url
    raise UserError(f"{name}: expected {alert.url_env or 'url'} to be a URL like https://host/path")


def retry_after_seconds(header: str, now: float) -> float:
    """Return the wait that Retry-After asks for, as seconds or a date. Zero if it is invalid."""
    try:
        seconds = float(header)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(header).timestamp() - now
        except (ValueError, OverflowError):
            return 0.0
    return min(seconds, MAX_RETRY_AFTER_SECONDS) if seconds > 0 else 0.0


def _threshold_notice(
    limits: Sequence[BudgetStatus], fullest: BudgetStatus, threshold: float, at_us: int
) -> Notice:
    """Say that a bucket has reached a threshold, or is strict and has refused a call below it."""
    budget = fullest.budget
    reached = fullest.share >= threshold
    news = f"reached {threshold * 100:g}%" if reached else "has no room for a call"
    text = _headline(budget, news, fullest)
    if fullest.balance.unknown and fullest.unit == "usd":
        text += (
            f" Calls of unknown cost, counted by estimate if at all: {fullest.balance.unknown:,}."
        )
    if reached and threshold == 1:
        text += _consequence(fullest)
    # The limits are part of the identity, so that a raised limit is announced again when reached.
    # A limit that follows the median is left out, as it moves with every case.
    amounts = None if budget.times_median else [each.limit for each in limits]
    return Notice(
        identity=[[budget.name, fullest.bucket.stored_name], amounts, threshold],
        text=text + _reset_sentence(budget, at_us),
        fields={"event": "threshold", "threshold": threshold} | _fields(budget, fullest, at_us),
        urgency=threshold,
    )


def _pause_notice(budget: Budget, pause: Pause, at_us: int) -> Notice:
    news = "has paused new cases" if pause.between_cases else "has paused its calls"
    text = _headline(budget, news, pause)
    if pause.rest is not None:
        text += f" The rest will take about {show_amount(pause.unit, pause.rest)}."
    text += f" To go on: {_literal(pause.command)}."
    return Notice(
        identity=["paused", [budget.name, pause.bucket.stored_name], pause.unit, pause.limit],
        text=text + _reset_sentence(budget, at_us),
        fields={"event": "paused", "threshold": None, "command": pause.command}
        | _fields(budget, pause, at_us),
        urgency=float("inf"),
    )


def _post_body(notices: Sequence[Notice]) -> dict[str, object]:
    """Return JSON that Slack accepts. `lanemeter` has the most urgent notice's fields."""
    first, *others = sorted(notices, key=lambda notice: -notice.urgency)
    if not others:
        return {"text": first.text, "lanemeter": first.fields}
    lines = [notice.text for notice in (first, *others)[:MAX_LINES]]
    if len(notices) > MAX_LINES:
        lines.append(
            f"And {len(notices) - MAX_LINES:,} more. "
            "`lanemeter budget list` shows where each stands."
        )
    return {
        "text": "\n".join(lines),
        "lanemeter": first.fields | {"others": [notice.fields for notice in others]},
    }


def _literal(text: str) -> str:
    """Return text as an escaped code span, so that Slack makes no mention or link of it."""
    return "`" + html.escape(text.replace("`", "'"), quote=False) + "`"


def _headline(budget: Budget, news: str, status: BudgetStatus | Pause) -> str:
    bucket = status.bucket
    places = []
    if bucket.run:
        places.append(f"run {_literal(bucket.run)}")
    if bucket.case:
        places.append(f"case {_literal(show_case(bucket.case, bucket.arm))}")
    where = f" in {', '.join(places)}" if places else ""
    spent = show_amount(status.unit, status.spent)
    limit = show_amount(status.unit, status.limit)
    return f"lanemeter: budget {_literal(budget.name)} {news}{where}: {spent} of {limit} spent."


def _consequence(status: BudgetStatus) -> str:
    if not status.blocks:
        return " It only warns, so calls go on."
    if status.budget.pauses:
        return " Calls now wait for a top-up."
    return " It now refuses calls."


def _reset_sentence(budget: Budget, at_us: int) -> str:
    window = window_us(budget.per, at_us)
    return f" It resets at {to_datetime(window[1]):%Y-%m-%d %H:%M} UTC." if window else ""


def _fields(budget: Budget, status: BudgetStatus | Pause, at_us: int) -> dict[str, object]:
    window = window_us(budget.per, at_us)
    return {
        "budget": budget.name,
        "per": budget.per,
        "run": status.bucket.run,
        "case": status.bucket.case,
        "unit": status.unit,
        "spent": exact_amount(status.unit, status.spent),
        "limit": exact_amount(status.unit, status.limit),
        "resets_at": to_datetime(window[1]).isoformat() if window else None,
    }
