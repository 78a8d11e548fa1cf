"""The routes of the page and of the JSON report: who may see them, and how they are sent."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import MappingProxyType
from typing import Any
from urllib.parse import parse_qsl

from aiohttp import web

from lanemeter.budgets.limits import Budget
from lanemeter.errors import UserError
from lanemeter.ledger.database import LedgerError
from lanemeter.ledger.ledger import Ledger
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
from lanemeter.web.sessions import (
    SESSION_DAYS,
    came_over_tls,
    end_session,
    is_signed_in,
    start_session,
)
from lanemeter.web.summary import draw_summary, is_one_run
from lanemeter.web.top_ups import top_up
from lanemeter.web.tradeoffs import draw_scores
from lanemeter.web.worker import WorkerPool

_REPORT_PARAMETERS = (*FILTERS, "reprice", "by", "sort", "top")
_CALLS_PARAMETERS = (*FILTERS, "reprice", "by", "sort", "find", "ending", "arm", "sample", "page")
# Each view's parameters, by its name under /lanemeter/.
VIEWS = MappingProxyType(
    {
        "": _CALLS_PARAMETERS,
        "totals": _CALLS_PARAMETERS,
        "scores": ("lane", "tag", "find"),
        "compare": ("a", "b", "score", "lane", "tag", "find", "page"),
    }
)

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


@dataclass(frozen=True)
class Site:
    """What a proxy serves its page with."""

    workers: WorkerPool
    ledger: Ledger
    budgets: Sequence[Budget]  # those that the configuration gives


async def serve_page(
    site: Site, request: web.BaseRequest, target: RequestTarget, access: Access
) -> web.Response:
    """Answer `/`, and all under `/lanemeter/` that is meant for people."""
    scheme = "https" if came_over_tls(request) else "http"
    page = PageRequest(
        view=target.path.removeprefix("/lanemeter").strip("/"),
        query=dict(report_filters(request.query, target)),
        origin=f"{scheme}://{request.host}",
        has_token=access.token is not None,
        offers_top_ups=any(reader.key.top_up for reader in access.readers),
    )
    try:
        return await _route(site, request, target, access, page)
    except LedgerError:
        if not _is_browser(request):
            raise
        message = "lanemeter cannot use its ledger just now. Its log says why. Reload to try again."
        return await _message_page(page, 503, "The ledger does not answer", message)


async def _route(
    site: Site, request: web.BaseRequest, target: RequestTarget, access: Access, page: PageRequest
) -> web.Response:
    if request.method == "POST" and page.view == "sign-in":
        return await _sign_in(request, access, page)
    if request.method == "POST" and page.view == "sign-out":
        response = _redirect(ROOT)
        await end_session(response, request, access, site.ledger)
        return response
    if request.method == "POST" and page.view == "top-up":
        return await _top_up(site, request, access, page)
    page = replace(page, is_signed_in=await is_signed_in(request, access, site.ledger))
    if _is_browser(request):
        return await _serve_browser(site.workers, request, target, access, page)

    # Other clients get errors as JSON, and no redirect.
    _require_reader(request, target, access, page)
    try:
        return await _serve_view(site.workers, request, target, page)
    except NotFound as error:
        raise Rejection(404, "not_found", str(error)) from error


def _is_browser(request: web.BaseRequest) -> bool:
    return "text/html" in request.headers.get("Accept", "")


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
        found = access.typed_on_page(offered or "")
        if found and found.key.read:
            start_session(response, request, found)
        return response

    try:
        _require_reader(request, target, access, page)
    except Rejection as rejection:
        if rejection.status not in (401, 403):
            raise
        problem = rejection.message if rejection.status == 403 else ""
        return await _sign_in_form(page, rejection.status, plain_address, problem)
    if page.view in ("sign-in", "sign-out", "top-up"):
        return _redirect(ROOT)

    try:
        return await _serve_view(workers, request, target, page)
    except NotFound as error:
        return await _message_page(page, 404, "Not found", str(error), error.suggestions)
    except LedgerError:
        raise
    except UserError as error:
        return await _message_page(page, 400, "That cannot be shown", str(error))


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


async def _message_page(
    page: PageRequest,
    status: int,
    heading: str,
    message: str,
    suggestions: Mapping[str, str] | None = None,
    back: str | None = None,
) -> web.Response:
    values = {"heading": heading, "message": message, "suggestions": suggestions, "back": back}
    filters = [name for name in VIEWS.get(page.view, ()) if name != "page" and name in page.query]
    return await _rendered("message.html", page, status, filters=filters, **values)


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
    reprice = _parse_switch("reprice", page.get("reprice") or None)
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


# The forms that are posted


def _require_reader(
    request: web.BaseRequest, target: RequestTarget, access: Access, page: PageRequest
) -> None:
    key = None if page.is_signed_in else access.identify(request, target.pairs.get("key"))
    require_read_access(request, key)


async def _sign_in(request: web.BaseRequest, access: Access, page: PageRequest) -> web.Response:
    form = await _read_form(request)
    then = _own_address(form.get("then", ""))
    found = access.typed_on_page(form.get("key", ""))
    if found is None:
        expected = "this proxy's token" if access.token else "one of this proxy's access keys"
        return await _sign_in_form(page, 401, then, f"That is not {expected}.")
    if not found.key.read:
        problem = "That key may spend, but it has no read = true."
        return await _sign_in_form(page, 403, then, problem)
    response = _redirect(then)
    start_session(response, request, found)
    return response


async def _sign_in_form(page: PageRequest, status: int, then: str, problem: str) -> web.Response:
    """Return the form, which leads to the address `then`."""
    page = replace(page, may_read=False)
    response = await _rendered(
        "sign_in.html", page, status, then=then, problem=problem, days=SESSION_DAYS
    )
    response.headers["WWW-Authenticate"] = "Bearer"
    return response


async def _top_up(
    site: Site, request: web.BaseRequest, access: Access, page: PageRequest
) -> web.Response:
    """Answer with a page that says what was done. The script shows its message in place."""
    form = await _read_form(request)
    back = _own_address(form.get("then", ""))
    try:
        done = await top_up(form, access, site.ledger, site.budgets)
    except Rejection as rejection:
        return await _message_page(page, rejection.status, "Top-up", rejection.message, back=back)
    except LedgerError:
        raise
    except UserError as error:
        return await _message_page(page, 400, "Top-up", f"Nothing was added: {error}.", back=back)
    return await _message_page(page, 200, "Top-up", done, back=back)


def _own_address(text: str) -> str:
    """Rebuild an address from its parts, so that a form can only lead to one of our views."""
    path, _, query = text.partition("?")
    view = path.removeprefix(ROOT)
    return address(view, **dict(parse_qsl(query))) if view in VIEWS else ROOT


async def _read_form(request: web.BaseRequest) -> dict[str, str]:
    """Read a form, within limits of size and time, since anyone may post it."""
    size = request.content_length
    if size is None or size > _MAX_FORM_BYTES:
        raise UserError(f"a form must state its length, of at most {_MAX_FORM_BYTES:,} bytes")
    try:
        async with asyncio.timeout(_FORM_SECONDS):
            body = await request.read()
    except (TimeoutError, ConnectionError):
        raise UserError("the form did not arrive whole") from None
    return dict(parse_qsl(body.decode(errors="replace")))
