"""The routes of the page and of the JSON report: who may see them, and how they are sent.

A browser signs in with a read key, and gets a cookie that is signed with the key but does not hold
it. Nothing is stored, so the cookie works on every replica and after a restart, and ends when the
key changes. Only the page accepts it, so it can read and never spend.
"""

import asyncio
import hmac
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any
from urllib.parse import parse_qsl

from aiohttp import web

from lanemeter.calls import SECOND_US
from lanemeter.config.settings import Key
from lanemeter.errors import UserError
from lanemeter.ledger.database import LedgerError
from lanemeter.ledger.ledger import now_us
from lanemeter.reports import terminal
from lanemeter.reports.context import (
    Context,
    UnknownRun,
    known_run,
    select,
)
from lanemeter.reports.options import FILTERS, parse_name
from lanemeter.reports.repricing import set_up_repricing
from lanemeter.reports.totals import report
from lanemeter.server.access import Access, require_read_access
from lanemeter.server.rejections import Rejection
from lanemeter.server.tagging import RequestTarget, report_filters
from lanemeter.web.case import draw_case
from lanemeter.web.comparison import draw_comparison
from lanemeter.web.rendering import ROOT, NotFound, PageRequest, address, render, served_policy
from lanemeter.web.runs import draw_runs
from lanemeter.web.summary import draw_summary, is_one_run
from lanemeter.web.tradeoffs import draw_scores
from lanemeter.web.worker import WorkerPool

_REPORT_PARAMETERS = (*FILTERS, "reprice", "by", "sort", "top")
_CALLS_PARAMETERS = (*FILTERS, "reprice", "sort", "find", "ending", "arm", "sample", "page")
# Each view's parameters, by its name under /lanemeter/.
VIEWS = MappingProxyType(
    {
        "": _CALLS_PARAMETERS,
        "totals": _CALLS_PARAMETERS,
        "scores": ("lane", "tag", "find"),
        "compare": ("a", "b", "score", "lane", "tag", "find", "page"),
    }
)

COOKIE = "lanemeter_session"
_SESSION_DAYS = 30
_SESSION_SECONDS = _SESSION_DAYS * 86_400
_MAX_FORM_BYTES = 16_384
_FORM_SECONDS = 10

_HEADERS = MappingProxyType({"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"})
_PAGE_HEADERS = MappingProxyType({**_HEADERS, "Referrer-Policy": "same-origin"})


async def serve_report(
    workers: WorkerPool, request: web.BaseRequest, target: RequestTarget
) -> web.Response:
    """Answer as `lanemeter report --format json` does."""
    query = _checked_query(request, target, _REPORT_PARAMETERS)
    headers = {**_HEADERS, "Content-Type": "application/json"}
    report = partial(_report_json, query=query)
    chunks = await workers.run_afresh(report, has_client_left=lambda: request.transport is None)
    return _in_chunks(chunks, headers)


async def serve_page(
    workers: WorkerPool, request: web.BaseRequest, target: RequestTarget, access: Access
) -> web.Response:
    """Answer `/`, and all under `/lanemeter/` that is meant for people."""
    scheme = "https" if _came_over_tls(request) else "http"
    page = PageRequest(
        view=target.path.removeprefix("/lanemeter").strip("/"),
        query=dict(report_filters(request.query, target)),
        origin=f"{scheme}://{request.host}",
        is_signed_in=_is_signed_in(request, access),
    )
    if request.method == "POST" and page.view == "sign-in":
        return await _sign_in(request, access, page)
    if request.method == "POST" and page.view == "sign-out":
        response = _redirect(ROOT)
        response.del_cookie(COOKIE, path=ROOT)
        return response
    if "text/html" in request.headers.get("Accept", ""):
        return await _serve_browser(workers, request, target, access, page)

    # Other clients get errors as JSON, and no redirect.
    _require_reader(request, target, access, page)
    try:
        return await _serve_view(workers, request, target, page)
    except NotFound as error:
        raise Rejection(404, "not_found", str(error)) from error


async def _serve_browser(
    workers: WorkerPool,
    request: web.BaseRequest,
    target: RequestTarget,
    access: Access,
    page: PageRequest,
) -> web.Response:
    plain_address = address(page.view, **page.query)
    # The cookie is sent only under ROOT, and a key must leave the address bar and the history.
    if not request.path.startswith(ROOT) or "key" in request.query:
        response = _redirect(plain_address)
        offered = request.query.get("key") or target.pairs.get("key")
        key = access.key_for(offered) if offered else None
        if key and key.read:
            _start_session(response, request, access, key)
        return response

    try:
        _require_reader(request, target, access, page)
    except Rejection as rejection:
        if rejection.status not in (401, 403):
            raise
        problem = rejection.message if rejection.status == 403 else ""
        return await _sign_in_form(page, rejection.status, plain_address, problem)
    if page.view in ("sign-in", "sign-out"):
        return _redirect(ROOT)

    try:
        return await _serve_view(workers, request, target, page)
    except NotFound as error:
        return await _error_page(page, 404, "Not found", str(error), error.suggestions)
    except LedgerError:
        message = (
            "lanemeter cannot read its ledger just now. Its log says why. Reload to try again."
        )
        return await _error_page(page, 503, "The ledger does not answer", message)
    except UserError as error:
        return await _error_page(page, 400, "That cannot be shown", str(error))


async def _serve_view(
    workers: WorkerPool, request: web.BaseRequest, target: RequestTarget, page: PageRequest
) -> web.Response:
    if page.view not in VIEWS:
        routes = ", ".join(address(view) for view in (*VIEWS, "report"))
        raise NotFound(f"There is no such view. The proxy's own are {routes}.")
    _checked_query(request, target, VIEWS[page.view])
    view = partial(_view_html, page=page)
    chunks = await workers.run(view, has_client_left=lambda: request.transport is None)
    return _in_chunks(chunks, _html_headers())


def _checked_query(
    request: web.BaseRequest, target: RequestTarget, known: Sequence[str]
) -> dict[str, str]:
    """Return the parameters. Refuse a mistyped or repeated one, which could widen a total."""
    query = report_filters(request.query, target)
    for name in query:
        if name not in known:
            raise UserError(f"unknown parameter {name!r}; expected any of {', '.join(known)}")
        if len(query.getall(name)) > 1:
            raise UserError(f"the parameter {name!r} is given more than once")
    return dict(query)


def _in_chunks(chunks: list[bytes], headers: Mapping[str, str]) -> web.Response:
    async def body() -> AsyncIterator[bytes]:
        for chunk in chunks:
            yield chunk
            await asyncio.sleep(0)  # calls go on while a large answer is sent

    length = sum(map(len, chunks))
    return web.Response(body=body(), headers={**headers, "Content-Length": str(length)})


async def _error_page(
    page: PageRequest,
    status: int,
    heading: str,
    message: str,
    suggestions: Mapping[str, str] | None = None,
) -> web.Response:
    return await _rendered(
        "problem.html", page, status, heading=heading, message=message, suggestions=suggestions
    )


async def _rendered(
    template: str, page: PageRequest, status: int, **values: object
) -> web.Response:
    """Return a page that needs no ledger. It is drawn in a thread, as templates compile slowly."""
    html = await asyncio.to_thread(render, template, page, **values)
    return web.Response(status=status, body=html.encode(), headers=_html_headers())


def _html_headers() -> dict[str, str]:
    return {
        **_PAGE_HEADERS,
        "Content-Type": "text/html; charset=utf-8",
        "Content-Security-Policy": served_policy(),
    }


def _redirect(location: str) -> web.Response:
    return web.Response(status=303, headers={**_PAGE_HEADERS, "Location": location})


# What a worker runs


def _report_json(context: Context, query: Mapping[str, str]) -> bytes:
    options: dict[str, Any] = {
        **query,
        "reprice": _parse_switch("reprice", query.get("reprice")),
        "top": _parse_top(query.get("top")),
    }
    return terminal.encode(report(context, **options).record)


def _view_html(context: Context, page: PageRequest) -> bytes:
    for name in ("find", "tag"):
        if page.get(name).strip():
            parse_name(name, page.get(name))
    try:
        return _draw_view(context, page).encode()
    except UnknownRun as error:
        suggestions = {name: address(run=name) for name in error.suggestions}
        raise NotFound(f"No call belongs to a run named “{error.run}”.", suggestions) from error


def _draw_view(context: Context, page: PageRequest) -> str:
    if page.view == "scores":
        return draw_scores(context, page)
    if page.view == "compare":
        return draw_comparison(context, page)
    if page.view == "" and page.query.keys() <= {"find", "page"}:
        return draw_runs(context, page)

    filters = {name: page.query[name] for name in FILTERS if name in page.query}
    if page.view == "totals":  # its form also sends the fields that were left blank
        filters = {name: text for name, text in filters.items() if text.strip()}
    selection = select(context, **filters)
    if page.view == "totals" and selection.run and not is_one_run(selection):
        known_run(context.ledger, selection.run)
    reprice = _parse_switch("reprice", page.query.get("reprice"))
    repricing = set_up_repricing(context) if reprice else None

    names_a_case = "case" in filters and filters.keys() <= {"run", "case"}
    if names_a_case and (html := draw_case(context, page, selection, repricing)):
        return html
    return draw_summary(context, page, selection, repricing)


def _parse_switch(name: str, text: str | None) -> bool:
    word = "false" if text is None else text.lower()
    if word not in ("true", "false", "1", "0"):
        raise UserError(f"{name}: expected true or false, got {word!r}")
    return word in ("true", "1")


def _parse_top(text: str | None) -> int | None:
    if text is None:
        return None
    if not text.isdecimal() or len(text) > 9:
        raise UserError(f"top: expected a number above zero, got {text!r}")
    return int(text)


# Signing in


def _require_reader(
    request: web.BaseRequest, target: RequestTarget, access: Access, page: PageRequest
) -> None:
    key = None if page.is_signed_in else access.identify(request, target.pairs.get("key"))
    require_read_access(request, key)


async def _sign_in(request: web.BaseRequest, access: Access, page: PageRequest) -> web.Response:
    form = await _read_form(request)
    then = _own_address(form.get("then", ""))
    key = access.key_for(form.get("key", ""))
    if key is None:
        return await _sign_in_form(page, 401, then, "That is not one of this proxy's access keys.")
    if not key.read:
        problem = "That key may spend, but it has no read = true."
        return await _sign_in_form(page, 403, then, problem)
    response = _redirect(then)
    _start_session(response, request, access, key)
    return response


async def _sign_in_form(page: PageRequest, status: int, then: str, problem: str) -> web.Response:
    """Return the form, which leads to the address `then`."""
    page = replace(page, may_read=False)
    response = await _rendered(
        "sign_in.html", page, status, then=then, problem=problem, days=_SESSION_DAYS
    )
    response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _own_address(text: str) -> str:
    """Rebuild an address from its parts, so that a form can only lead to one of our views."""
    path, _, query = text.partition("?")
    view = path.removeprefix(ROOT)
    return address(view, **dict(parse_qsl(query))) if view in VIEWS else ROOT


async def _read_form(request: web.BaseRequest) -> dict[str, str]:
    """Read the sign-in form, within limits of size and time, since anyone may post it."""
    size = request.content_length
    if size is None or size > _MAX_FORM_BYTES:
        raise UserError(
            f"the sign-in form must state its length, of at most {_MAX_FORM_BYTES:,} bytes"
        )
    try:
        async with asyncio.timeout(_FORM_SECONDS):
            body = await request.read()
    except (TimeoutError, ConnectionError):
        raise UserError("the sign-in form did not arrive whole") from None
    return dict(parse_qsl(body.decode(errors="replace")))


def _start_session(
    response: web.Response, request: web.BaseRequest, access: Access, key: Key
) -> None:
    expiry = str(now_us() // SECOND_US + _SESSION_SECONDS)
    response.set_cookie(
        COOKIE,
        _session_value(access, key, expiry),
        max_age=_SESSION_SECONDS,
        path=ROOT,
        httponly=True,
        samesite="Lax",  # so that a link from a chat or a CI log opens signed in
        secure=_came_over_tls(request),
    )


def _is_signed_in(request: web.BaseRequest, access: Access) -> bool:
    cookie = request.cookies.get(COOKIE, "")
    if not cookie.isascii():
        return False
    expiry = cookie.partition(".")[0]
    expected = (_session_value(access, key, expiry) for key in access.keys if key.read)
    is_ours = any(hmac.compare_digest(cookie, value) for value in expected)
    return is_ours and int(expiry) > now_us() // SECOND_US


def _session_value(access: Access, key: Key, expiry: str) -> str:
    signature = access.sign(key, f"{COOKIE} {expiry}".encode())
    return f"{expiry}.{signature.hex()}"


def _came_over_tls(request: web.BaseRequest) -> bool:
    # The proxy itself speaks plain HTTP, so only the browser or a server in front can tell.
    headers = request.headers
    return (
        headers.get("Origin", "").startswith("https:")
        or headers.get("X-Forwarded-Proto") == "https"
    )
