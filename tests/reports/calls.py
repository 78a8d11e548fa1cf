"""Ledger rows for the tests of reports."""

from datetime import datetime
from decimal import Decimal
from itertools import count

from lanemeter.calls import Call, Usage, call_id, to_us
from lanemeter.cases import CaseReport
from lanemeter.money import to_nanousd

_serial = count()


def row(lane="agent", usd="0.1", at="2026-03-15T12:00", **fields):
    started_us = to_us(datetime.fromisoformat(at + "Z"))
    usual = {
        "provider": "openai",
        "api": "chat",
        "model": "m",
        "outcome": "ok",
        "measured": True,
        "usage": Usage(1000, 0, None, 100),
        "cost_basis": "unpriced" if usd is None else "configured",
        "cost_nanousd": None if usd is None else to_nanousd(Decimal(usd)),
    }
    usual["arm"] = fields.get("tags", {}).get("arm", "")  # as the proxy sets it
    return Call(id=call_id(started_us, f"{next(_serial):08x}"), started_us=started_us, lane=lane, **usual | fields)


def _without_usage(lane, usd, **fields):
    return row(lane, usd, **{"measured": False, "usage": Usage()} | fields)


def refused(lane="agent", **fields):
    usual = {"outcome": "refused", "reason": "budget_exceeded", "cost_basis": "unbilled"}
    return _without_usage(lane, "0", **usual | fields)


def failed(lane="agent", **fields):
    return _without_usage(lane, "0", outcome="failed", status=401, cost_basis="unbilled", **fields)


def unmeasured(lane="agent", **fields):
    return _without_usage(lane, None, cost_basis="unmeasured", estimated_nanousd=5 * 10**8, **fields)


def pending(lane="agent", **fields):
    return _without_usage(lane, None, outcome="pending", cost_basis=None, **fields)


def on_plan(lane="agent", billing="plan", **fields):
    return row(lane, "0", billing=billing, cost_basis=billing, **fields)


def said(run, case, ended=None, score=None, at="2026-03-15T13:00", **fields):
    """The harness's word on a case, by default after its calls."""
    return CaseReport(run, case, to_us(datetime.fromisoformat(at + "Z")), ended, score, **fields)
