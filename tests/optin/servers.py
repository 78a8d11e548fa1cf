"""Outside servers, for tests that are in a network namespace with only loopback."""

import asyncio
import os
from contextlib import asynccontextmanager, suppress

import aiohttp

from optin.environments import environment
from rig import eventually, unused_port


@asynccontextmanager
async def serving(site, health_url, *command, **variables):
    with (site.folder / f"{command[0].name}.log").open("wb") as log:
        process = await asyncio.create_subprocess_exec(*command, env=os.environ | variables, stdout=log, stderr=log)

    async def healthy():
        assert process.returncode is None, f"see {log.name}"
        with suppress(aiohttp.ClientError):
            return (await site.get("", url=health_url)).status == 200

    try:
        await eventually(healthy, 300)
        yield
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


@asynccontextmanager
async def phoenix_server(site):
    """Yield the URL of an empty Phoenix. It binds its gRPC port on every interface."""
    port = unused_port()
    url = f"http://127.0.0.1:{port}"
    quiet = dict.fromkeys(("PHOENIX_TELEMETRY_ENABLED", "PHOENIX_ALLOW_EXTERNAL_RESOURCES"), "false")
    folders = dict.fromkeys(("PHOENIX_WORKING_DIR", "HOME"), str(site.folder))
    program = environment("phoenix") / "phoenix"
    place = {"PHOENIX_HOST": "127.0.0.1", "PHOENIX_PORT": str(port)}
    async with serving(site, f"{url}/healthz", program, "serve", **quiet, **folders, **place):
        yield url
