"""The form that tops up a paused limit, and what happens when it is sent.

- The right is typed into the form each time, as a key or the token. A browser adds nothing to a
  request that would give it, so no other site or port can make it top up.
- The form's id names a limit, and counts the top-ups that it has had. It becomes the top-up's id in
  the ledger. So a double click, or two people who saw the same pause, make one top-up.
"""

import asyncio
import hashlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lanemeter.budgets.limits import Budget, Pause, TopUp
from lanemeter.ledger.ledger import Ledger
from lanemeter.ledger.reader import LedgerReader
from lanemeter.ledger.top_ups import RepeatedTopUp, TopUpRequest, add_top_up
from lanemeter.money import Unit, exact_amount
from lanemeter.reports.budgets import top_up_sentence
from lanemeter.server.access import Access
from lanemeter.server.rejections import Rejection


class TopUpForm(NamedTuple):
    id: str
    unit: Unit
    amount: str  # the suggested one


def form_for(pause: Pause, top_ups: Sequence[TopUp]) -> TopUpForm:
    """Return a pause's form. `top_ups` are all the ledger's."""
    bucket = pause.bucket._replace(arm="")
    earlier = [
        each
        for each in top_ups
        if (each.budget, each.key.bucket, each.key.unit) == (pause.budget, bucket, pause.unit)
        and each.run in (None, pause.top_up_run)
    ]
    state = (pause.budget, pause.top_up_run, bucket.stored_name, pause.unit, len(earlier))
    form_id = hashlib.sha256(ascii(state).encode()).hexdigest()[:24]
    return TopUpForm(form_id, pause.unit, exact_amount(pause.unit, pause.top_up))


async def top_up(
    fields: Mapping[str, str], access: Access, ledger: Ledger, configured: Sequence[Budget]
) -> str:
    """Make the top-up that a form asks for. Return what to tell the user."""
    made_by = _who_may(fields.get("key", ""), access)
    form_id = fields.get("id", "")
    pause = await asyncio.to_thread(_pause_of, ledger.reader, form_id)
    if pause is None:
        raise await asyncio.to_thread(_too_late, ledger.reader, form_id)
    request = TopUpRequest(
        budget=pause.budget,
        amount=fields.get("amount", ""),
        run=pause.top_up_run,
        case=pause.bucket.case,
        made_by=made_by,
        unit=pause.unit,
        id=form_id,
    )
    try:
        return await add_top_up(ledger, configured, request)
    except RepeatedTopUp:
        raise await asyncio.to_thread(_too_late, ledger.reader, form_id) from None


def _who_may(secret: str, access: Access) -> str:
    """Return who is to be recorded for a top-up, or reject one who lacks the right."""
    found = access.typed_on_page(secret)
    if found and found.key.top_up:
        return "token" if access.token else f"key {found.key.name}"
    if access.token:
        problem = "That is not the token that this page's proxy printed when it started."
    else:
        problem = "A top-up needs an access key with top_up = true."
    raise Rejection(403, "key_not_allowed", f"{problem} Nothing was added.")


def _pause_of(ledger: LedgerReader, form_id: str) -> Pause | None:
    top_ups = ledger.top_ups()
    return next((each for each in ledger.pauses() if form_for(each, top_ups).id == form_id), None)


def _too_late(ledger: LedgerReader, form_id: str) -> Rejection:
    for made in ledger.top_ups():
        if made.id == form_id:
            message = f"Already topped up: {top_up_sentence(made)} Nothing more was added."
            return Rejection(409, "already_topped_up", message)
    message = "That pause is over, or has been topped up since it was shown. Nothing was added."
    return Rejection(409, "not_paused", message)
