"""Lifetime totals for each lane, provider and model, which the ledger keeps for metrics."""

from typing import NamedTuple

from msgspec import Struct

from lanemeter.calls import Call, Usage
from lanemeter.cases import STOPPED_EARLY

# Metrics name this many models and group the rest, which bounds the number of series.
MAX_MODELS = 200
OTHER_MODELS = "other"
NO_MODEL = "unknown"


class TokenSplit(NamedTuple):
    """A call's tokens as counts that do not overlap."""

    uncached_input: int
    cache_read: int
    cache_write: int
    visible_output: int
    reasoning: int


TOKEN_KINDS = TokenSplit._fields


def split_tokens(usage: Usage) -> TokenSplit:
    """Return counts that add up to the usage, even if a reported subset exceeds its whole."""
    inputs = usage.input_tokens or 0
    outputs = usage.output_tokens or 0
    read = min(usage.cache_read_tokens or 0, inputs)
    written = min(usage.cache_write_tokens or 0, inputs - read)
    reasoning = min(usage.reasoning_tokens or 0, outputs)
    return TokenSplit(inputs - read - written, read, written, outputs - reasoning, reasoning)


class Totals(Struct, gc=False):
    """The lifetime totals of one lane, provider and model.

    They are Prometheus counters, so they never fall. The exception is `estimated_nanousd`, which
    loses a call's estimate when its usage arrives late.
    """

    lane: str
    provider: str
    model: str
    cost_nanousd: int = 0
    estimated_nanousd: int = 0
    undelivered_nanousd: int = 0
    ok: int = 0
    failed: int = 0
    refused: int = 0
    interrupted: int = 0
    stopped_early: int = 0  # apart from `refused`, since an early stop must fire no alert
    unpriced: int = 0
    unmeasured: int = 0
    overruns: int = 0
    uncached_input: int = 0
    cache_read: int = 0
    cache_write: int = 0
    visible_output: int = 0
    reasoning: int = 0
    first_us: int = 0  # when the earliest of these calls started

    def count(self, call: Call) -> None:
        """Add a call that has just ended."""
        self._add_one(STOPPED_EARLY if call.reason == STOPPED_EARLY else call.outcome)
        if call.cost_nanousd is None and call.cost_basis:
            self._add_one(call.cost_basis)
        self._add_spend(call, call.cost_nanousd or 0, split_tokens(call.usage))

    def correct(self, call: Call, earlier: Call) -> None:
        """Add the cost and tokens that arrived late for a call already counted as `earlier`."""
        more_cost = max(0, (call.cost_nanousd or 0) - (earlier.cost_nanousd or 0))
        pairs = zip(split_tokens(call.usage), split_tokens(earlier.usage), strict=True)
        more_tokens = TokenSplit(*(max(0, new - old) for new, old in pairs))
        self._add_spend(call, more_cost, more_tokens)

    def withdraw_estimate(self, earlier: Call) -> None:
        """Take back the estimate of a call whose usage has now arrived.

        This is apart from `correct` because the late reply may name another model.
        """
        self._note_start(earlier)
        self.estimated_nanousd -= earlier.estimated_nanousd or 0

    def _add_one(self, counter: str) -> None:
        setattr(self, counter, getattr(self, counter) + 1)

    def _note_start(self, call: Call) -> None:
        if not self.first_us or call.started_us < self.first_us:
            self.first_us = call.started_us

    def _add_spend(self, call: Call, cost_nanousd: int, tokens: TokenSplit) -> None:
        self._note_start(call)
        self.cost_nanousd += cost_nanousd
        self.estimated_nanousd += call.estimated_nanousd or 0
        if call.delivered is False:
            self.undelivered_nanousd += cost_nanousd
        self.overruns += call.overran
        self.uncached_input += tokens.uncached_input
        self.cache_read += tokens.cache_read
        self.cache_write += tokens.cache_write
        self.visible_output += tokens.visible_output
        self.reasoning += tokens.reasoning
