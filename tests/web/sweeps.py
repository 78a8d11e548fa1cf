"""A made-up week of sweeps, priced by the catalogue: for the browser's tests and the README's picture."""

import random
from dataclasses import dataclass

from msgspec.structs import replace

from lanemeter.budgets.settlement import refuse
from lanemeter.calls import SECOND_US, Call, Usage, call_id
from lanemeter.cases import CaseReport
from lanemeter_client.names import trial_name

HOUR_US = 3600 * SECOND_US


@dataclass
class Sweep:
    run: str
    model: str
    skill: float  # the share of cases solved
    hours_ago: float
    cases: int = 60
    is_cached: bool = True
    unjudged: int = 0  # the last cases, whose judge is refused
    arm: str = ""
    trials: int = 1  # of each sample

    def rows(self, prices, now_us):
        """Its calls, and what its harness reported."""
        dice = random.Random(self.run + self.arm)
        calls, reports = [], []
        for number in range(self.cases):
            case = trial_name(f"retail-{number // self.trials:03}", number % self.trials + 1)
            at_us = now_us - round(self.hours_ago * HOUR_US) + (number * 20 + dice.randrange(60)) * SECOND_US
            for lane, provider, model, usage in self._turns(dice):
                call = Call(
                    id=call_id(at_us, f"{dice.getrandbits(48):012x}"),
                    started_us=at_us,
                    lane=lane,
                    provider=provider,
                    api="chat",
                    run=self.run,
                    case=case,
                    arm=self.arm,
                    model=model,
                    outcome="ok",
                    delivered=True,
                    measured=True,
                    duration_ms=600 + usage.output_tokens * dice.uniform(10, 16),
                    tags={"prompt": ("terse", "careful")[number % 2]},
                    usage=usage,
                )
                cost = prices.cost(call)
                calls.append(replace(call, cost_basis=cost.basis, cost_nanousd=cost.nanousd))
                at_us += round(call.duration_ms * 1000) + dice.randrange(SECOND_US)
            if number < self.cases - self.unjudged:
                score = float(dice.random() < self.skill)
                named = {"polite": float(len(calls) % 7 > 0)} if self.arm else {}
                reports.append(CaseReport(self.run, case, at_us, "finished", score, arm=self.arm, scores=named))
            else:
                unsent = replace(calls[-1], usage=Usage(), measured=False, duration_ms=None, delivered=None)
                calls[-1] = refuse(unsent, "budget_exceeded", 403, "judge-per-run")
        return sorted(calls, key=lambda call: call.id), reports

    def _turns(self, dice):
        provider = "anthropic" if self.model.startswith("claude") else "openai"
        context, before = dice.randrange(4000, 6000), 0
        for turn in range(max(2, round(dice.lognormvariate(1.7, 0.5)))):
            reply = dice.randrange(120, 420)
            thinking = dice.randrange(900) if self.model.startswith("gpt-5") else 0
            read = before if self.is_cached else 0
            written = context - before if self.is_cached and provider == "anthropic" else 0
            yield "agent", provider, self.model, Usage(context, read, written, reply + thinking, thinking)
            yield "synthetic_user", "openai", "gpt-4o", Usage(500 + 90 * turn, 0, 0, dice.randrange(30, 90))
            before, context = context, context + reply + dice.randrange(400, 2600)
        yield "judge", "openai", "gpt-5", Usage(context, 0, 0, 1100, 900)


WEEK = (
    Sweep("sonnet-nightly", "claude-sonnet-4-5", 0.76, hours_ago=9, cases=120, unjudged=7),
    Sweep("opus-baseline", "claude-opus-4-5", 0.86, hours_ago=27),
    Sweep("gpt-5-reasoning", "gpt-5", 0.72, hours_ago=33),
    Sweep("sonnet-no-cache", "claude-sonnet-4-5", 0.7, hours_ago=52, is_cached=False),
    Sweep("haiku-fast", "claude-haiku-4-5", 0.55, hours_ago=75),
    Sweep("gpt-5-mini", "gpt-5-mini", 0.5, hours_ago=99),
)

ARMS = tuple(
    Sweep("which-model", model, skill, hours_ago=3, arm=arm, trials=3)
    for arm, model, skill in (
        ("anthropic/claude-sonnet-4-5 temperature=0.7 level=hard", "claude-sonnet-4-5", 0.8),
        ("anthropic/claude-opus-4-5", "claude-opus-4-5", 0.7),
        ("openai/gpt-5-mini", "gpt-5-mini", 0.5),
    )
)


async def write_sweeps(ledger, prices, now_us, sweeps=WEEK):
    for sweep in sweeps:
        calls, reports = sweep.rows(prices, now_us)
        await ledger.record(calls)
        await ledger.record_cases(reports)
