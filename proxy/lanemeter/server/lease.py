"""A proxy's lease on its pending rows, and whether it can write to its ledger.

A proxy renews its lease every second. If it dies, the lease runs out, and another proxy charges the
calls that it left pending.
"""

import asyncio
import logging
from collections.abc import Callable

from lanemeter.budgets.limits import Pause
from lanemeter.calls import SECOND_US, Call
from lanemeter.ledger.database import LEASE_US, LedgerError
from lanemeter.ledger.ledger import Ledger
from lanemeter.server.serve_budgets import ServeBudgets
from lanemeter.state import ProxyState

HEARTBEAT_SECONDS = 1
MAX_HEARTBEAT_GAP_US = 4 * SECOND_US  # a longer gap means an outage or a suspend

log = logging.getLogger(__name__)


class Lease:
    """Renews this process's lease, and charges the calls of processes that have lost theirs.

    After an outage or a suspend every lease looks expired. So a process judges others only when its
    own heartbeats have been unbroken for a whole lease, which gave each live one the same chance to
    renew.
    """

    def __init__(
        self,
        ledger: Ledger,
        process: str,
        health: "LedgerHealth",
        publish: Callable[[Call], None],
        serve_budgets: ServeBudgets | None = None,
    ) -> None:
        self._ledger = ledger
        self._process = process
        self._health = health
        self._publish = publish
        self._serve_budgets = serve_budgets  # under `run`
        self._first_beat_us = 0
        self._steady_since_us = 0
        self._last_beat_us = 0
        self._announced: tuple[Pause, ...] = ()

    async def keep(self) -> None:
        """Send heartbeats until cancelled."""
        while True:
            try:
                await self.beat()
            except Exception as error:  # noqa: BLE001 - the lease must outlive any failure, which is counted
                self._health.failed(error)
            else:
                self._health.worked()
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def beat(self) -> None:
        """Renew the lease, publish this process's pauses, and do the ledger's upkeep."""
        state = self._health.state
        beat_us = await self._ledger.heartbeat(self._process, state.waiting)
        if not 0 <= beat_us - self._last_beat_us <= MAX_HEARTBEAT_GAP_US:
            self._steady_since_us = beat_us
        self._last_beat_us = beat_us
        self._first_beat_us = self._first_beat_us or beat_us
        is_steady = beat_us - self._steady_since_us >= LEASE_US
        is_recovering = not is_steady and self._steady_since_us != self._first_beat_us

        if is_recovering:
            await self._ledger.restore_budgets(self._process)
        await self.announce_pauses(state.pauses)
        if self._serve_budgets:
            await self._serve_budgets.refresh(beat_us, self._steady_since_us)
        if is_steady:
            await self._charge_orphans(beat_us)
        await self._ledger.tidy()

    async def announce_pauses(self, pauses: tuple[Pause, ...]) -> None:
        if pauses != self._announced:
            await self._ledger.announce_pauses(self._process, pauses)
            self._announced = pauses

    async def _charge_orphans(self, beat_us: int) -> None:
        # As of the heartbeat, not of now: this process may have been suspended in between.
        orphans = await self._ledger.interrupt_orphans(beat_us)
        if orphans:
            log.warning(
                "charged %d calls that a stopped process left pending at their holds",
                len(orphans),
            )
        for call in orphans:
            self._publish(call)


class LedgerHealth:
    """Counts the failed writes of the lease and the gate. It logs when outages start and end."""

    def __init__(self, state: ProxyState) -> None:
        self.state = state

    def failed(self, error: Exception) -> None:
        if self.state.ledger_ok:
            unexpected = None if isinstance(error, LedgerError) else error
            log.error("%s. Calls get 503 until it recovers.", error, exc_info=unexpected)
        self.state.ledger_ok = False
        self.state.ledger_failures += 1

    def worked(self) -> None:
        if not self.state.ledger_ok:
            log.info("the ledger can be written again")
        self.state.ledger_ok = True
