"""A real model behind the proxy, and a real trace store in front of it."""

import asyncio
import os
import subprocess
import sys
from itertools import product

import anthropic
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from lanemeter.calls import STANDARD_LANES
from optin.environments import ENVS, environment
from optin.servers import phoenix_server, serving
from rig import eventually, needs_program, needs_shared, table, unused_port

pytestmark = pytest.mark.optin

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GGUF = ENVS / "smollm2-135m.gguf"
RULES = "You work at a shop's help desk. Be brief and polite, and never promise a refund without an order number. "


def prepare():
    needs_program("micromamba")
    environment("llama")
    environment("phoenix")
    if not GGUF.exists():
        python, partial = environment("gguf") / "python", GGUF.with_suffix(".partial")
        fetch = (
            f"print(__import__('huggingface_hub').snapshot_download({MODEL!r}, allow_patterns=['*.json', 'model.*']))"
        )
        folder = subprocess.check_output([python, "-c", fetch], text=True).strip()
        subprocess.run([python, needs_shared("real-model/to_gguf.py"), folder, partial], check=True)
        partial.rename(GGUF)


async def ask(url, api, stream, question):
    """A chat stream does not ask for usage, so the proxy has to."""
    messages, common = [{"role": "user", "content": RULES + question}], {"model": "smollm2", "stream": stream}
    async with (anthropic.AsyncAnthropic if api == "messages" else openai.AsyncOpenAI)(
        base_url=url, api_key="-"
    ) as sdk:
        if api == "responses":
            reply = await sdk.responses.create(input=messages, max_output_tokens=24, **common)
        else:
            route = sdk.messages if api == "messages" else sdk.chat.completions
            reply = await route.create(messages=messages, max_tokens=24, **common)
        if stream:
            assert [event async for event in reply]


async def three_lanes(site, llama, phoenix):
    site.configure(table("[providers.local]", base_url=f"{llama}/v1", billing="free"))
    site.env["OTEL_EXPORTER_OTLP_ENDPOINT"] = phoenix
    await site.spawn()
    for number, (lane, api, stream) in enumerate(product(STANDARD_LANES, ("chat", "responses", "messages"), (0, 1))):
        for question in (f"Where is order {number}?", f"Can I return order {number}?"):
            await ask(f"{site.url}/lane/{lane}/via/local/v1", api, bool(stream), question)
    await site.stop()
    return await site.settled(36)


async def check(site):
    llama_port = unused_port()
    llama = f"http://127.0.0.1:{llama_port}"
    flags = f"--alias smollm2 --host 127.0.0.1 --port {llama_port} -t 1 -c 2048 -np 2 --offline --no-webui --metrics"
    async with (
        serving(site, f"{llama}/health", environment("llama") / "llama-server", "-m", GGUF, *flags.split()),
        phoenix_server(site) as phoenix,
    ):
        rows = await three_lanes(site, llama, phoenix)
        families = text_string_to_metric_families((await site.get("/metrics", url=llama)).body.decode())
        counters = {sample.name: sample.value for family in families for sample in family.samples}

        async def stored():
            spans = (await site.get("/v1/projects/default/spans?limit=100", url=phoenix)).json["data"]
            return len(spans) >= len(rows) and spans

        spans = await eventually(stored, 60)

    ours = sorted((row.usage.input_tokens, row.usage.cache_read_tokens, row.usage.output_tokens) for row in rows)
    inputs, cached, outputs = map(sum, zip(*ours, strict=True))
    print(f"{len(rows)} calls: {inputs} input tokens, {cached} of them cached, and {outputs} output.", counters)
    assert all(row.measured and row.outcome == "ok" for row in rows)
    assert cached > 0
    # The server's own counters, which no reply carries. It counts only the prompt tokens that it had to process.
    assert inputs - cached == counters["llamacpp:prompt_tokens_total"]
    assert outputs == counters["llamacpp:tokens_predicted_total"]

    assert {span["span_kind"] for span in spans} == {"LLM"}
    names = [f"llm.token_count.{name}" for name in ("prompt", "prompt_details.cache_read", "completion")]
    assert sorted(tuple(span["attributes"].get(name) for name in names) for span in spans) == ours


async def test_the_ledger_equals_llama_servers_counters_and_phoenix_shows_the_calls(site, request):
    if os.environ.get("INSIDE_OWN_NETWORK"):
        await check(site)
        return
    # Phoenix binds its gRPC port on every interface, so the test runs again in a network that has only loopback.
    prepare()
    apart = (
        needs_program("unshare"),
        "-rn",
        "sh",
        "-c",
        '"$0" link set lo up && exec "$@"',
        needs_program("ip", "/sbin"),
    )
    again = (sys.executable, "-m", "pytest", "-qs", "-m", "optin", "--basetemp", site.folder / "inner", request.path)
    inner = await asyncio.create_subprocess_exec(*apart, *again, env=os.environ | {"INSIDE_OWN_NETWORK": "1"})
    assert await inner.wait() == 0
