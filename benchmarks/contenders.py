"""How each contender is installed, started and checked."""

import asyncio
import json
import os
import re
import secrets
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil

from benchmarks.provider import MODEL
from lanemeter.config.providers import BUILT_IN_PROVIDERS
from lanemeter.ledger.ledger import now_us, open_ledger
from lanemeter.ledger.selection import Selection

HERE = Path(__file__).parent
ENVS = HERE.parent / ".envs"
LANEMETER = Path(sys.executable).with_name("lanemeter")
KEY = "sk-benchmark"
PREVIOUS_RELEASE = "175c25b"
PREVIOUS_LANEMETER = ENVS / PREVIOUS_RELEASE / "bin/lanemeter"


class Invalid(Exception):
    """The run did not do what it claims to measure."""


def request_body(model, pace="now", size=1000, max_tokens=256):
    """About `size` bytes: one message for each kilobyte, as in a long conversation."""
    text = "A line of an eval's prompt, of no interest.\n" * 20
    messages = [{"role": ("user", "assistant")[number % 2], "content": text} for number in range(size // 934)]
    messages[0]["content"], messages[-1]["role"] = f"@{pace} {text}", "user"
    streamed = {"stream": True} if pace in ("paced", "slow") else {}
    return json.dumps({"model": model, "messages": messages, "max_tokens": max_tokens, **streamed}).encode()


class Server:
    """A process that prints its URL. This base class runs the stand-in provider."""

    name, model, path, metrics = "provider", MODEL, "/v1/chat/completions", None
    environment, pins = None, ()

    def __init__(self, bench):
        self.bench = bench
        self.id = f"{self.name}-{secrets.token_hex(3)}"
        self.folder = bench.folder / self.id
        self.url = self.process = self.start_seconds = None
        self.run = "first"
        self.answered = 0

    @classmethod
    def install(cls):
        if cls.pins:
            folder, uv = ENVS / cls.environment, [sys.executable, "-m", "uv", "--quiet"]
            subprocess.run([*uv, "venv", "--allow-existing", "--python", sys.executable, folder], check=True)
            subprocess.run([*uv, "pip", "install", "--python", folder / "bin/python", *cls.pins], check=True)

    def command(self):
        """Return the command line, and the environment variables that it needs."""
        return [sys.executable, HERE / "provider.py"], {}

    def listening_on(self, log):
        found = re.search(r"(http://127\.0\.0\.1:\d+)\D", log.read_text())
        return found and found[1]

    @asynccontextmanager
    async def running(self):
        self.folder.mkdir()
        log, (words, variables) = self.folder / "log", self.command()
        # Nothing is inherited: a developer's keys, collector or outbound proxy must play no part.
        variables |= {"PATH": os.environ["PATH"], "HOME": str(self.folder), "OTEL_BSP_SCHEDULE_DELAY": "1000"}
        variables |= {name: os.environ[name] for name in ("PYTHONPATH",) if name in os.environ and not self.pins}
        began = time.perf_counter()
        with log.open("wb") as output:
            self.process = psutil.Popen(words, cwd=self.folder, env=variables, stdout=output, stderr=output)
        try:
            while not (url := self.listening_on(log)):
                if self.process.poll() is not None or time.perf_counter() - began > 120:
                    raise Invalid(f"{self.name} did not start:\n{log.read_text()[-2000:]}")
                await asyncio.sleep(0.005)
            self.url = url
            await self.call(request_body(self.model))
            self.start_seconds = time.perf_counter() - began
            print(f"  {self.name} is process {self.process.pid}", file=sys.stderr)
            yield self
            await self.check()
        finally:
            self.process.terminate()
            try:
                await asyncio.to_thread(self.process.wait, 15)
            except psutil.TimeoutExpired:
                self.process.kill()

    async def call(self, body, opened=None):
        """Make one call, and read it to its end. Its first bytes set the future `opened`."""
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}", "X-Eval-Role": "agent"}
        headers |= {"X-Eval-Run": self.run, "X-Eval-Case": secrets.token_hex(6)}
        async with self.bench.http.post(self.url + self.path, data=body, headers=headers) as reply:
            text = await reply.content.readany()
            if opened:
                opened.set_result(None)
            text += await reply.content.read()
        if reply.status != 200 or b"word " not in text or b'"stop"' not in text:
            raise Invalid(f"{self.name} answered {reply.status}: {text[-500:]}")
        self.answered += 1
        return reply

    async def get(self, path):
        async with self.bench.http.get(self.url + path, headers={"Authorization": f"Bearer {KEY}"}) as reply:
            if reply.status != 200:
                raise Invalid(f"{self.name} answered {reply.status} to {path}")
            return await reply.text()

    def cpu_seconds(self):
        return sum(sum(each.cpu_times()[:2]) for each in (self.process, *self.process.children(recursive=True)))

    def megabytes(self):
        return sum(each.memory_info().rss for each in (self.process, *self.process.children(recursive=True))) / 1e6

    async def new_spans(self):
        return json.loads(await self.bench.provider.get(f"/{self.id}/spans"))

    async def catch_up(self):
        """Wait for the work that the server does after replying."""

    async def check(self):
        """Raise Invalid unless the server did all the work that it is credited with."""


class Relay(Server):
    name = "relay"

    def command(self):
        return [sys.executable, HERE / "relay.py", self.bench.provider.url], {}


class Lanemeter(Server):
    name, metrics = "lanemeter", "/metrics"
    program = (LANEMETER,)

    def __init__(self, bench, ledger=None, usd=1_000_000):
        super().__init__(bench)
        self.ledger, self._usd = str(ledger or self.folder / "lanemeter.db"), usd
        self._since_us = now_us()
        self._called, self._spans = Counter(), Counter()

    def command(self):
        provider, profiles = self.bench.provider.url, self.bench.options.profile
        words = [sys.executable, "-m", "cProfile", "-o", profiles / f"{self.id}.prof"] if profiles else []
        words += [*self.program, "serve", "--port=0", f"--ledger={self.ledger}", f"--budget=all={self._usd}/run"]
        words += [f"--provider={name}={provider}/v1" for name in BUILT_IN_PROVIDERS]
        return words, {"OTEL_EXPORTER_OTLP_ENDPOINT": f"{provider}/{self.id}"}

    async def call(self, body, opened=None):
        self._called[(await super().call(body, opened)).headers["x-lanemeter-call-id"]] += 1

    async def catch_up(self):
        with suppress(TimeoutError):  # `check` then says how many are missing
            async with asyncio.timeout(30):
                while self._spans.total() < self.answered:
                    await asyncio.sleep(0.1)
                    self._spans.update(filter(None, await self.new_spans()))  # a case's span has no call id

    async def rows(self):
        async with open_ledger(self.ledger) as ledger:
            return list(ledger.reader.calls(Selection(since_us=self._since_us)))

    async def check(self):
        await self.catch_up()
        rows = await self.rows()
        priced = Counter(row.id for row in rows if (row.outcome, row.cost_basis) == ("ok", "catalog"))
        if not (self._called == priced == self._spans and len(rows) == len(priced) == self.answered):
            found = f"{len(rows)} rows, {len(priced)} of them ok and priced, and {self._spans.total()} spans"
            raise Invalid(f"lanemeter answered {self.answered} calls, and left {found}")


class Previous(Lanemeter):
    """The last release, built from this repository's history."""

    name = "previous"
    program = (PREVIOUS_LANEMETER,)

    @classmethod
    def install(cls):
        _install_release(PREVIOUS_RELEASE, PREVIOUS_LANEMETER.parents[1])

    async def rows(self):
        """Read with plain SQL, since today's code would try to migrate a ledger that the release has open."""
        query = "SELECT id, outcome, cost_basis FROM calls WHERE started_us >= ?"
        with closing(sqlite3.connect(self.ledger)) as database:
            rows = database.execute(query, (self._since_us,)).fetchall()
        return [SimpleNamespace(id=call_id, outcome=outcome, cost_basis=basis) for call_id, outcome, basis in rows]


def _install_release(commit, folder):
    if (folder / "bin/lanemeter").exists():
        return
    uv = [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--allow-existing", "--python", sys.executable, folder], check=True)
    with tempfile.TemporaryDirectory() as source:
        archive = subprocess.check_output(["git", "archive", commit], cwd=HERE.parent)
        subprocess.run(["tar", "-x"], input=archive, cwd=source, check=True)
        install = [*uv, "pip", "install", "--compile-bytecode", "--python", folder / "bin/python"]
        subprocess.run([*install, "--constraint", "constraints.txt", ".[postgres]"], cwd=source, check=True)


class WithoutUvloop(Lanemeter):
    name = "asyncio"
    program = (
        sys.executable,
        "-c",
        "import asyncio, uvloop; uvloop.run = asyncio.run; from lanemeter.cli.main import main; main()",
    )


class LiteLLM(Server):
    name, metrics, environment = "litellm", "/metrics/", "litellm-proxy"
    pins = (
        "litellm[proxy]==1.108.22",
        "prometheus-client==0.27.0",
        "opentelemetry-sdk==1.45.2",
        "opentelemetry-exporter-otlp==1.45.2",
        "opentelemetry-instrumentation-fastapi==0.66b2",
    )

    def command(self):
        provider = self.bench.provider.url
        route = {"model": f"openai/{MODEL}", "api_base": f"{provider}/v1", "api_key": KEY}
        config = {
            "model_list": [{"model_name": MODEL, "litellm_params": route}],
            "general_settings": {"master_key": KEY},
            # lanemeter's spans hold no prompt, so LiteLLM is spared exporting them too.
            "litellm_settings": {"callbacks": ["prometheus", "otel"], "turn_off_message_logging": True},
        }
        (self.folder / "config.yaml").write_text(json.dumps(config))
        local = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
        variables = {f"LITELLM_LOCAL_{name}": "True" for name in local} | {
            "LITELLM_TELEMETRY_DISABLED": "true",
            "LITELLM_LOG": "ERROR",
            "LITELLM_MODE": "PRODUCTION",
            "OTEL_EXPORTER": "otlp_http",
            "OTEL_ENDPOINT": f"{provider}/{self.id}/v1/traces",
        }
        with socket.create_server(("127.0.0.1", 0)) as unused:
            self._port = unused.getsockname()[1]
        flags = ["--config=config.yaml", "--host=127.0.0.1", f"--port={self._port}"]
        return [ENVS / self.environment / "bin/litellm", *flags], variables

    def listening_on(self, log):
        """Probe the port, since LiteLLM does not print it at this log level."""
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0 and f"http://127.0.0.1:{self._port}"

    async def catch_up(self):
        """Its callbacks run after the reply, so this waits out the exporter's delay, and then for it to go quiet."""
        await asyncio.sleep(1)
        for _ in range(50):
            before = self.cpu_seconds()
            await asyncio.sleep(0.2)
            if self.cpu_seconds() - before < 0.03:
                return

    async def check(self):
        await self.catch_up()
        if not await self.new_spans() or "litellm_" not in await self.get(self.metrics):
            raise Invalid("LiteLLM's telemetry was not on")


class TensorZero(Server):
    name, environment, pins = "tensorzero", "tensorzero", ("tensorzero==2026.6.0",)
    model, path = "tensorzero::model_name::m", "/openai/v1/chat/completions"

    def command(self):
        (self.folder / "gateway.toml").write_text(f"""
            gateway.disable_pseudonymous_usage_analytics = true
            gateway.observability.enabled = false
            models.m.routing = ["stand_in"]
            [models.m.providers.stand_in]
            type = "openai"
            api_base = "{self.bench.provider.url}/v1"
            model_name = "{MODEL}"
            api_key_location = "none"
        """)
        script = (
            "import signal; from tensorzero.tensorzero import _start_http_gateway as start; "
            "gateway = start(config_file='gateway.toml', clickhouse_url=None, postgres_url=None, valkey_url=None, "
            "async_setup=False); print(gateway.base_url, flush=True); signal.pause()"
        )
        return [ENVS / self.environment / "bin/python", "-c", script], {}


CONTENDERS = {each.name: each for each in (Lanemeter, Previous, WithoutUvloop, Relay, LiteLLM, TensorZero)}
