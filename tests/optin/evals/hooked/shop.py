"""What the evals of this folder share: six orders, of which the stand-in's judge fails every third.

Each role has a model of its own, and each request names its order, so a test knows the true lane and case of a call.
"""

import asyncio
import json
import urllib.request

AGENT, JUDGE, USER = "gpt-4o-mini", "gpt-4o", "gpt-4.1"
REQUESTS = [f"Refund order {number}." for number in range(6)]


def ask(model, text):
    body = json.dumps({"model": model, "max_tokens": 200, "messages": [{"role": "user", "content": text}]})
    headers = {"Content-Type": "application/json", "Authorization": "Bearer no-key"}
    request = urllib.request.Request("https://api.openai.com/v1/chat/completions", body.encode(), headers)
    with urllib.request.urlopen(request) as reply:
        return json.load(reply)["choices"][0]["message"]["content"]


def answer(request):
    ask(AGENT, request)
    return request


def complain(request):
    ask(USER, request)
    return request


def passes(said):
    return json.loads(ask(JUDGE, said))["pass"]


async def in_thread(function, text):
    return await asyncio.to_thread(function, text)
