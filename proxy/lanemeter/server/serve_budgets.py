"""The budgets of each live `serve` on a run's ledger, which bind the run beside its own."""

import logging
from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence

from msgspec.structs import replace

from lanemeter.budgets.limits import Budget
from lanemeter.ledger.ledger import Ledger
from lanemeter.money import show_amount

# A budget still binds for this many heartbeats after its `serve` was last seen. Otherwise paused
# runs would spend freely while it restarts, or until it has renewed its lease after an outage.
GRACE_HEARTBEATS = 10

log = logging.getLogger(__name__)


class ServeBudgets:
    """Keeps a run's gate up to date as other processes start and stop serving."""

    def __init__(
        self,
        ledger: Ledger,
        process: str,
        run: str,
        own: Sequence[Budget],
        bind: Callable[[Sequence[Budget]], None],
    ) -> None:
        self._ledger = ledger
        self._process = process
        self._run = run
        self._own = own
        self._bind = bind
        self._binding: list[Budget] = []
        self._heartbeats_missed = Counter[str]()  # by the name of a budget that no `serve` has

    async def refresh(self) -> None:
        """Read which budgets bind the run now. Call this at each heartbeat."""
        served = await self._ledger.budgets_of_serves()
        served += self._in_grace({budget.name for budget in served})
        binding: list[Budget] = []
        for budget in served:
            only_warns = not (budget.blocks or budget.is_pace)
            if not only_warns and not any(map(budget.repeats, (*self._own, *binding))):
                binding.append(replace(budget, is_serves=True))
        added = [budget for budget in binding if budget not in self._binding]
        dropped = [budget for budget in self._binding if budget not in binding]
        if not (added or dropped):
            return
        await self._ledger.record_binding(self._process, self._run, added)
        self._bind(binding)
        self._binding = binding
        if dropped:
            log.warning("a `lanemeter serve` has gone, and with it %s", _described(dropped))
        if added:
            log.info("a `lanemeter serve` on this ledger binds this run: %s", _described(added))

    def _in_grace(self, served: Container[str]) -> list[Budget]:
        """Count this heartbeat for each budget that has gone, and return those that still bind."""
        gone = [budget for budget in self._binding if budget.name not in served]
        missed = {budget.name: self._heartbeats_missed[budget.name] + 1 for budget in gone}
        self._heartbeats_missed = Counter(missed)
        return [budget for budget in gone if missed[budget.name] <= GRACE_HEARTBEATS]


def _described(budgets: Iterable[Budget]) -> str:
    described = []
    for budget in budgets:
        limits = " and ".join(show_amount(unit, limit) for unit, limit in budget.limits.items())
        described.append(f"'{budget.name}' ({limits} {budget.period})")
    return ", ".join(described)
