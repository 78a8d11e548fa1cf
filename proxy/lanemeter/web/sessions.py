"""A browser's session on the page.

Its cookie is signed with a read key but does not hold it, so it works on every replica and after a
restart, and ends when the key changes. The ledger lists the sessions that were signed out.

A browser sends a cookie to every port of a host, where an agent under test may be listening. So a
session only ever reads the page: it makes no call and no top-up.
"""

import hmac
import secrets
from typing import NamedTuple

from aiohttp import web

from lanemeter.calls import SECOND_US
from lanemeter.ledger.ledger import Ledger, now_us
from lanemeter.server.access import Access, Credential
from lanemeter.web.rendering import ROOT

COOKIE = "lanemeter_session"
SESSION_DAYS = 30
_SESSION_SECONDS = SESSION_DAYS * 86_400


class _Session(NamedTuple):
    id: str
    expires_us: int


def start_session(response: web.Response, request: web.BaseRequest, reader: Credential) -> None:
    claim = f"{secrets.token_hex(16)}.{now_us() + _SESSION_SECONDS * SECOND_US}"
    response.set_cookie(
        COOKIE,
        _signed(claim, reader),
        max_age=_SESSION_SECONDS,
        path=ROOT,
        httponly=True,
        samesite="Lax",  # so that a link from a chat or a CI log opens signed in
        secure=came_over_tls(request),
    )


async def is_signed_in(request: web.BaseRequest, access: Access, ledger: Ledger) -> bool:
    session = _session_of(request, access)
    return session is not None and not await ledger.is_signed_out(session.id)


async def end_session(
    response: web.Response, request: web.BaseRequest, access: Access, ledger: Ledger
) -> None:
    if session := _session_of(request, access):
        await ledger.sign_out(*session)
    response.del_cookie(COOKIE, path=ROOT)


def _session_of(request: web.BaseRequest, access: Access) -> _Session | None:
    """Return the session in the request's cookie, if that is ours and has not expired."""
    cookie = request.cookies.get(COOKIE, "")
    claim = cookie.rpartition(".")[0]
    if not cookie.isascii():
        return None
    if not any(hmac.compare_digest(cookie, _signed(claim, each)) for each in access.readers):
        return None
    session, _, expires_us = claim.partition(".")
    return _Session(session, int(expires_us)) if int(expires_us) > now_us() else None


def _signed(claim: str, reader: Credential) -> str:
    signature = hmac.digest(reader.secret.encode(), f"session {claim}".encode(), "sha256")
    return f"{claim}.{signature.hex()}"


def came_over_tls(request: web.BaseRequest) -> bool:
    # The proxy itself speaks plain HTTP, so only the browser or a server in front can tell.
    headers = request.headers
    return (
        headers.get("Origin", "").startswith("https:")
        or headers.get("X-Forwarded-Proto") == "https"
    )
