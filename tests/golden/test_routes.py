"""What a real `lanemeter serve` answers, on the ledger in ledger.sql."""

import json
from urllib.parse import urlencode

from golden.transcripts import check
from rig import CHAT, answer, prompt, table

READER = "made-up-key-of-the-reader"
SANDBOX = "made-up-key-of-the-sandbox"
KEYS = [
    table("[[keys]]", name="reader", key_env="READER_KEY", read=True),
    table("[[keys]]", name="sandbox", key_env="SANDBOX_KEY", lane="agent"),
]
UNPINNED_HEADERS = {"date", "server", "content-length"}

ODD_RUN = urlencode({"run": "<b>café & co"})
PAGES = {
    "page_runs": [""],
    "page_run": [f"?run={run}" for run in ("baseline", "cut", "troubled", "misc")] + [f"?{ODD_RUN}"],
    "page_totals": ["totals", "totals?lane=judge&since=2025-06-03&reprice=true"],
    "page_case": ["?run=baseline&case=task-6", "?run=troubled&case=resumed", f"?{ODD_RUN}&case=%3D1%2B1"],
    "page_case_list": ["?run=candidate&sort=-score", "?run=troubled&ending=cut_short&find=e&sort=name"],
    "page_scores": ["scores", "scores?tag=arm&lane=all"],
    "page_compare": ["compare", "compare?a=baseline&b=candidate", "compare?a=long&b=short&tag=arm"],
    "page_problems": ["nowhere", "?run=baselin", "?run=baseline&case=absent", "?colour=red", "totals?since=soon"],
}
REPORTS = ["?run=baseline&case=task-1", "?by=run&sort=cost&top=1&reprice=true", "?by=colour", "?run=a&run=b"]

CONTENTS = {"contents": [{"parts": [{"text": "Say yes."}]}]}
APIS = {
    CHAT: prompt(model="small"),
    "/v1/responses": {"model": "small", "input": "Say yes."},
    "/v1/messages": prompt(model="small"),
    "/v1beta/models/small:generateContent": CONTENTS,
    "/v1beta/interactions": {"model": "small", "input": "Say yes."},
    "/v1/embeddings": {"model": "embedder", "input": "Yes."},
    "/v1/images/generations": {"model": "painter", "prompt": "A cat."},
    "/v1/audio/speech": {"model": "speaker", "input": "Yes."},
    "/via/local/model/small/converse": {"messages": []},
    "/via/local/api/chat": prompt(model="small"),
    "/via/local/v1/rerank": {"model": "small", "query": "Yes?", "documents": ["Yes."]},
}


async def entry(site, path, body=None, *, key=READER, headers=None, form=None):
    method = "GET" if body is None and form is None else "POST"
    sent = ({"X-Lanemeter-Key": key} if key else {}) | (headers or {})
    reply = await site.send(method, path, headers=sent, json=body, data=form)
    lines = [f"> {method} {path}", *(f"> {name}: {value}" for name, value in sent.items())]
    if method == "POST":
        lines.append(f"> {json.dumps(body or form)}")
    lines.append(str(reply.status))
    received = sorted((name.lower(), value) for name, value in reply.headers.items())
    lines += [f"{name}: {value}" for name, value in received if name not in UNPINNED_HEADERS]
    return "\n".join([*lines, "", reply.body.decode().rstrip("\n"), ""])


async def page(site, address, **options):
    return await entry(site, f"/lanemeter/{address}", headers={"Accept": "text/html"}, **options)


async def signing_in(site):
    return [
        await page(site, "?run=cut", key=None),
        await page(site, "sign-in", key=None, form={"key": "wrong"}),
        await page(site, "sign-in", key=None, form={"key": SANDBOX}),
        await page(site, "sign-in", key=None, form={"key": READER, "then": "/lanemeter/?run=cut"}),
        await page(site, f"scores?key={READER}", key=None),
        await page(site, "sign-out", key=None, form={}),
    ]


async def errors(site):
    small = prompt(model="small")
    return [
        await entry(site, "/metrics", key=None),
        await entry(site, "/metrics", key=SANDBOX),
        await entry(site, "/lanemeter/nowhere"),
        await entry(site, "/robots.txt"),
        await entry(site, "/healthz", headers={"Host": "elsewhere.invalid"}),
        await entry(site, f"/lane/agent{CHAT}", small, key="wrong"),
        await entry(site, f"/lane/judge{CHAT}", small, key=SANDBOX),
        await entry(site, f"/lane/jugde{CHAT}", small),
        await entry(site, f"/lane/agent/via/nobody{CHAT}", small),
        await entry(site, f"/lane/agent{CHAT}", prompt(model="mystery")),
        await entry(site, "/lane/agent/v1/images/generations", {"model": "mystery-painter", "prompt": "A cat."}),
        await entry(site, "/lane/agent/v1/fine_tuning/jobs", {"model": "small"}),
    ]


async def refusals(site):
    """The ledger has already used up the retriever's calls, and the case's dollars."""
    by_api = [await entry(site, f"/lane/retriever{path}", body) for path, body in APIS.items()]
    tags = {"X-Eval-Run": "baseline", "X-Eval-Case": "task-6", "X-Eval-Tags": "arm=long"}
    return [*by_api, await entry(site, f"/lane/agent{CHAT}", prompt(model="large"), headers=tags)]


async def harness(site):
    site.stand_in.answers(answer(model="small"))
    tags = {"X-Eval-Run": "live", "X-Eval-Case": "one"}
    score = {"run": "live", "case": "one", "score": 1, "ended": "finished"}
    return [
        await entry(site, f"/lane/agent{CHAT}", prompt(model="small"), headers=tags),
        await entry(site, "/lanemeter/cases", score),
        await entry(site, "/lanemeter/cases", score, key=SANDBOX),
        await entry(site, "/lanemeter/cases", score | {"score": "high"}),
        await entry(site, "/lanemeter/cases", score | {"run": "nowhere"}),
        await entry(site, "/lanemeter/cases"),
        await entry(site, "/lanemeter/runs", {"run": "live", "cases": 3, "bypassed": {"elsewhere.invalid": 1}}),
        await entry(site, "/lanemeter/runs", {"run": "live", "cases": -1}),
    ]


async def test_every_route(site):
    """One test, since a proxy takes a second to start. What writes to the ledger comes last."""
    site.config.write_text("\n".join([site.config.read_text(), *KEYS]))
    site.env |= {"READER_KEY": READER, "SANDBOX_KEY": SANDBOX}
    await site.spawn()
    transcripts = {
        "route_metrics": [await entry(site, "/metrics")],
        "route_healthz": [await entry(site, "/healthz", key=None)],
        "route_report": [await entry(site, f"/lanemeter/report{query}") for query in REPORTS],
    }
    for name, addresses in PAGES.items():
        transcripts[name] = [await page(site, address) for address in addresses]
    transcripts["page_sign_in"] = await signing_in(site)
    transcripts["route_errors"] = await errors(site)
    transcripts["route_refusals"] = await refusals(site)
    transcripts["route_harness"] = await harness(site)
    check(site.folder, transcripts)
