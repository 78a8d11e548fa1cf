"""An eval written as tests, which knows nothing of lanemeter."""

import json
import os

import openai
import pytest


@pytest.fixture(scope="session")
def client():
    with openai.OpenAI() as client:
        yield client


@pytest.mark.parametrize("order", range(int(os.environ["ORDERS"])))
def test_refund(client, order):
    messages = [{"role": "user", "content": f"Refund order {order}."}]
    reply = client.chat.completions.create(model=os.environ["MODEL"], messages=messages)
    assert json.loads(reply.choices[0].message.content)["pass"]
