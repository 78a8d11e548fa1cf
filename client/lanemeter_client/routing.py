"""Decides, for any HTTP library, whether a request is tagged, rerouted or left alone."""

from __future__ import annotations

import functools
import re
from collections.abc import Container
from typing import NamedTuple
from urllib.parse import quote, urlsplit

from lanemeter_client import scope
from lanemeter_client.addresses import Address
from lanemeter_client.names import arm_name, case_name
from lanemeter_client.patching import warn_once
from lanemeter_client.proxy import Proxy, configured_proxy, report_queue

MAX_TAGS = 14  # the proxy takes 16, and may add `role` and `client_run`
# A harness may set any User-Agent, and the proxy must know which interim reply Python takes.
TAKES_INTERIM_REPLIES = ("x-lanemeter-client", "python")

_MAX_OUTER_CASES = 4
_LEADING_PAIR = re.compile(r"/+(key|lane|run|case|via)/[^/]*")
# WebSocket sessions with a model. The proxy meters none, so its registry does not list them.
_WEBSOCKET_INFERENCE = re.compile(r"(/realtime|/responses|BidiGenerateContent)$")


class Request(NamedTuple):
    """A request that is about to be sent."""

    method: str
    url: str
    header_names: Container[str]  # must answer `in` for names in lower case


class Changes(NamedTuple):
    """How to change a request. The headers are added to its own, and are to be sent as UTF-8."""

    headers: list[tuple[str, str]]
    # Where to send it instead, past any forward proxy, and without its Host header.
    url: str | None = None


class _Destination(NamedTuple):
    """Where a URL leads. It is cached, because an eval calls the same few URLs many times."""

    address: Address
    is_proxy: bool
    named_in_path: frozenset[str] = frozenset()  # which of lane, run and case
    url_at_proxy: str | None = None  # set if the URL is a provider's


def changes_for(request: Request) -> Changes | None:
    """Return how to tag and reroute a request, or None to leave it alone.

    A request that is left alone is counted as bypassed if it is inference.
    """
    proxy = configured_proxy()
    if proxy is None:
        return None
    destination = _destination(proxy, request.url)
    if destination.is_proxy or _can_be_rerouted(destination, request):
        return Changes(_label_headers(proxy, destination, request), destination.url_at_proxy)
    _count_if_inference(proxy, destination, request)
    return None


def url_at_proxy(request: Request) -> str | None:
    """Return the URL of `changes_for`, for a library that connects before it writes headers."""
    proxy = configured_proxy()
    if proxy is None:
        return None
    destination = _destination(proxy, request.url)
    return destination.url_at_proxy if _can_be_rerouted(destination, request) else None


def headers_for(request: Request) -> list[tuple[str, str]]:
    """Return the headers of `changes_for`, for a request that has already been rerouted."""
    proxy = configured_proxy()
    if proxy is None:
        return []
    destination = _destination(proxy, request.url)
    if destination.is_proxy:
        return _label_headers(proxy, destination, request)
    _count_if_inference(proxy, destination, request)
    return []


@functools.lru_cache(maxsize=256)
def _destination(proxy: Proxy, url: str) -> _Destination:
    address = Address.parse(url)
    if proxy.address.covers(address):
        path = address.path[len(proxy.address.path) :]
        return _Destination(address, is_proxy=True, named_in_path=_leading_pairs(path))
    if address not in proxy.providers:
        return _Destination(address, is_proxy=False)
    parts = urlsplit(url)
    origin = quote(f"{address.scheme}://{parts.netloc.rpartition('@')[2]}", safe="")
    query = f"?{parts.query}" if parts.query else ""
    at_proxy = f"{proxy.address.origin}/origin/{origin}{parts.path or '/'}{query}"
    return _Destination(address, is_proxy=False, url_at_proxy=at_proxy)


def _can_be_rerouted(destination: _Destination, request: Request) -> bool:
    """A WebSocket needs a connection of its own, so `transports.sockets` handles it instead."""
    return destination.url_at_proxy is not None and "upgrade" not in request.header_names


def _count_if_inference(proxy: Proxy, destination: _Destination, request: Request) -> None:
    """Count inference at a host that is not a provider's. `transports.sockets` covers those."""
    path = destination.address.path
    is_proxy_for_sandboxes = path.startswith("/key/")  # its second address, under `run --host`
    if proxy.run is None or is_proxy_for_sandboxes or destination.url_at_proxy:
        return
    opens_a_session = "upgrade" in request.header_names and _WEBSOCKET_INFERENCE.search(path)
    if opens_a_session or (request.method.upper() == "POST" and proxy.is_inference(path)):
        report_queue().count_bypassed(proxy, destination.address.authority)


def _label_headers(
    proxy: Proxy, destination: _Destination, request: Request
) -> list[tuple[str, str]]:
    """Return the scope as headers, leaving out what the request says in its own headers or path."""
    current = scope.as_the_user_named(scope.current())
    in_path = destination.named_in_path
    wanted = [TAKES_INTERIM_REPLIES, *proxy.key_headers.items()]
    if "lane" in current and "lane" not in in_path:
        wanted.append(("x-eval-role", case_name(current["lane"])))
    if "role" in current:
        wanted.append(("x-eval-harness-role", case_name(current["role"])))
    if "case" in current and "case" not in in_path and "x-eval-case" not in request.header_names:
        cases = (*current.get("outer_cases", ())[-_MAX_OUTER_CASES:], current["case"])
        wanted.append(("x-eval-case", current["case"]))
        # This also tells the proxy that the case's ending will be reported.
        wanted.append(("x-lanemeter-cases", "/".join(quote(each, safe="") for each in cases)))
        if "attempt" in current:
            wanted.append(("x-lanemeter-attempt", str(current["attempt"])))
    if arm := arm_name(scope.arm_of(current)):
        wanted.append(("x-lanemeter-arm", arm))
    if proxy.run and not proxy.started_by_run and "run" not in in_path:
        wanted.append(("x-eval-run", proxy.run))
    labels = [label for label in wanted if label[0] not in request.header_names]
    if current.get("tags"):
        # The proxy joins these to the request's own.
        labels.append(("x-eval-tags", _tags_header(current["tags"])))
    return labels


def _leading_pairs(path: str) -> frozenset[str]:
    names = set()
    position = 0
    while pair := _LEADING_PAIR.match(path, position):
        names.add(pair[1])
        position = pair.end()
    return frozenset(names)


def _tags_header(tags: dict[str, str]) -> str:
    """Return the tags in a form that the proxy cannot reject."""
    if len(tags) > MAX_TAGS:
        warn_once("some tags were dropped", f"a call takes {MAX_TAGS} from tags()")
    pairs = []
    for name, value in list(tags.items())[:MAX_TAGS]:
        safe_name = case_name(name.replace(",", ";").replace("=", ":"))
        safe_value = case_name(value.replace(",", ";")) if value else ""
        pairs.append(f"{safe_name}={safe_value}")
    return ",".join(pairs)
