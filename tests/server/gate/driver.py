"""A real gate on a real ledger, with no sockets, and with clocks and rounds that the test turns by hand."""

import tomllib
from dataclasses import dataclass

from msgspec.structs import replace

from lanemeter.budgets.balances import TOTAL, Bucket
from lanemeter.budgets.limits import LimitKey
from lanemeter.budgets.settlement import charge
from lanemeter.calls import SECOND_US, Call, RequestEstimate, Usage
from lanemeter.cases import CaseReport
from lanemeter.config.prices import price_book
from lanemeter.config.settings import Config
from lanemeter.ledger.database import LedgerError
from lanemeter.server.gate import Gate
from lanemeter.server.lease import LedgerHealth
from lanemeter.state import ProxyState
from rig import PRICE

TOKEN = 10**6  # nano-dollars, so that a budget of $0.10 is one of 100 tokens
DAY = 86_400


@dataclass
class Clock:
    seconds: float = 0.0

    def monotonic(self):
        return self.seconds

    def now_us(self):
        return round((20_000 * DAY + self.seconds) * SECOND_US)


def state(ticket):
    """`waiting`, `admitted`, or the reason for its refusal."""
    if not ticket.answer.done():
        return "waiting"
    rejection = ticket.answer.result()
    return rejection.code if rejection else "admitted"


def states(*tickets):
    return list(map(state, tickets))


class FlakyLedger:
    """A ledger whose next commit can have a `fault`: "lost", "unconfirmed", or a coroutine that runs before it."""

    def __init__(self, ledger):
        self.ledger = ledger
        self.fault = None

    def round(self, *arguments):
        real = self.ledger.round(*arguments)
        real_commit = real.commit

        async def commit(**writes):
            fault, self.fault = self.fault, None
            if callable(fault):
                await fault()
            done = fault != "lost" and await real_commit(**writes)
            if fault in ("lost", "unconfirmed"):
                raise LedgerError("the connection broke")
            return done

        real.commit = commit
        return real


class Driver:
    def __init__(self, ledger, *settings, clock=None, process="p"):
        self.ledger = ledger
        self.process = process
        self.clock = clock or Clock()
        self.config = Config.model_validate(tomllib.loads("\n".join([*settings, PRICE])))
        self.prices = price_book(self.config)
        self.state = ProxyState()
        self.published = []
        self.flaky = FlakyLedger(ledger)
        self.gate = Gate(
            self.flaky,
            self.config,
            self.config.budget_rules(),
            self.prices,
            LedgerHealth(self.state),
            self.published.append,
            clock=self.clock.now_us,
            monotonic=self.clock.monotonic,
        )

    async def rounds(self):
        """Commit rounds until the gate would sleep."""
        for _ in range(100):
            self.clock.seconds += 0.001
            if not await self.gate.commit_round():
                return
        raise AssertionError("the gate never comes to rest")

    async def pass_time(self, seconds=0.1, polls=1):
        for _ in range(polls):
            self.clock.seconds += seconds / polls
            await self.rounds()

    def enter(self, hold, lane="agent", run="r", case=None, model="m", outer=None, arm=""):
        """A call with `outer`, the cases around its own, is one that the client named."""
        draft = Call("", 0, lane, "openai", "chat", run, case, arm, request_model=model, output_cap=hold)
        return self.gate.enter(replace(draft, process=self.process), RequestEstimate(0), outer_cases=outer)

    async def ask(self, hold, **labels):
        ticket = self.enter(hold, **labels)
        await self.rounds()
        return ticket

    def ended(self, ticket, cost):
        usage = Usage(input_tokens=0, output_tokens=cost)
        duration_ms = (self.clock.now_us() - ticket.call.started_us) / 1000
        call = replace(ticket.call, outcome="ok", status=200, measured=True, usage=usage, duration_ms=duration_ms)
        return charge(call, self.prices, RequestEstimate(0))

    async def settle(self, ticket, cost):
        assert state(ticket) == "admitted"
        self.gate.settle_later(self.ended(ticket, cost))
        await self.rounds()

    async def spend(self, cost, **labels):
        await self.settle(await self.ask(cost, **labels), cost)

    async def report(self, case, ended="finished", score=None, arm=""):
        await self.ledger.record_cases([CaseReport("r", case, self.clock.now_us(), ended, score, arm=arm)])
        self.gate.note_ending(Bucket("case", "r", case, arm=arm))

    async def top_up(self, tokens, bucket=TOTAL, name="cap"):
        await self.ledger.top_up(LimitKey(name, bucket, "usd"), tokens * TOKEN)
