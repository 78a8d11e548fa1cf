"""Tags and reroutes the requests of lm15, DSPy's own HTTP client."""

from __future__ import annotations

import dataclasses
from types import ModuleType
from typing import Any, Callable

from lanemeter_client.patching import TAGGING, around
from lanemeter_client.proxy import configured_proxy
from lanemeter_client.routing import TAKES_INTERIM_REPLIES, Request, changes_for


def patch(module: ModuleType) -> None:
    transport = getattr(module, "StdlibTransport", None) or module.StdlibAsyncTransport

    @around(transport, "stream")
    def stream(original: Callable[..., Any], self: Any, request: Any) -> Any:
        return original(self, _prepared(request))

    @around(module, "proxy_route_for")
    def route(original: Callable[..., Any], url: Any, **options: Any) -> Any:
        """A rerouted request skips any forward proxy."""
        with TAGGING:
            proxy = configured_proxy()
            is_run = proxy is not None and proxy.started_by_run
            if (
                proxy
                and is_run
                and (url.host, url.port) == (proxy.address.host, proxy.address.port)
            ):
                return None
        return original(url, **options)


def _prepared(request: Any) -> Any:
    with TAGGING:
        names = {name.lower() for name, _ in request.headers}
        changes = changes_for(Request(request.method, request.url, names))
        if changes is None:
            return request
        labels = [
            (name, value.encode().decode("latin-1"))
            for name, value in changes.headers
            if (name, value) != TAKES_INTERIM_REPLIES  # lm15 would take one for the real reply
        ]
        own = [each for each in request.headers if not changes.url or each[0].lower() != "host"]
        return dataclasses.replace(request, url=changes.url or request.url, headers=labels + own)
    return request
