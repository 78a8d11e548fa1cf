"""One module for each destination of call records and ledger totals.

prometheus, otel, otel_metrics and webhook implement `Exporter`, and `lanemeter.telemetry` hands
them each call.
atif and kiln are file formats, for `lanemeter export`.
"""

from typing import Protocol

from lanemeter.calls import Call


class Exporter(Protocol):
    """A destination for finished calls. It runs on the call path, so it only counts or queues."""

    @property
    def name(self) -> str:
        """The name under which its faults are logged and counted."""

    def export(self, call: Call) -> None:
        """Take a call that has just ended. No call is given twice."""

    def export_late(self, call: Call) -> None:
        """Take a call again, because its usage arrived after it was exported."""
