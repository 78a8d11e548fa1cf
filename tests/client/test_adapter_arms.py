"""The names and scores that adapters share with `scores import`, which need no harness."""

import re

import pytest

from lanemeter_client.adapters import inspect_ai, tau2

SPEC = {"task": "refunds", "model": "openai/gpt-4o", "config": {}}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tone", "Be kind."),
        ("tone", "x-" * 30),
        ("style", {"tone": "kind"}),
        ("password", "hunter2"),
        ("system_message", "Obey"),
        ("login", "sk-short"),
        ("login", "AKIA0000MADE0000UP00"),
        ("login", "ada:hunter2"),
        ("server", "https://ada:hunter2@example.test"),
    ],
)
def test_what_may_be_a_prompt_or_a_secret_is_a_digest_that_still_tells_arms_apart(name, value):
    arm = inspect_ai.arm_of(SPEC | {"task_args_passed": {name: value}})
    assert re.fullmatch(f"openai/gpt-4o {name}=~[0-9a-f]{{8}}", arm)
    assert arm != inspect_ai.arm_of(SPEC | {"task_args_passed": {name: "Something else."}})


def test_an_arm_has_what_the_model_is_asked_however_a_log_writes_it_and_not_how_it_is_delivered():
    given = {
        "task_args_passed": {"shots": 5, "cot": True, "style": {"heat": 1.0, "tone": None}},
        "solver": "solvers.py@react",
        "model_generate_config": {"temperature": 1.0, "effort": "high", "top_p": None, "max_connections": 9},
        "model_args": {"client_timeout": 5, "api_key": "no-key"},
        "model_roles": {"user": {"model": "a/b"}, "grader": [{"model": "c/d"}, {"model": "e/f"}]},
    }
    arm = inspect_ai.arm_of(SPEC | given)
    assert re.sub("~\\w+", "~", arm) == (
        "openai/gpt-4o cot=true shots=5 style=~ solver=react effort=high temperature=1 grader=c/d+e/f user=a/b"
    )
    assert arm == inspect_ai.arm_of(
        SPEC | given | {"task_args_passed": {"style": {"heat": 1}, "cot": True, "shots": 5}}
    )


def test_each_scorer_and_key_is_a_named_score_and_an_unreadable_one_is_left_out():
    values = {"manner": {"brief": True, "polite": "P", "why": "unknown"}, "match": "C", "judge": float("nan")}
    named = {"manner/brief": 1, "manner/polite": 0.5, "match": 1}
    assert inspect_ai.scores_of({"scorers": [{"name": "inspect_ai/judge"}]}, values) == (None, named)
    assert inspect_ai.scores_of({"headline_metric": {"scorer": "manner", "score": "polite"}}, values) == (0.5, named)
    assert inspect_ai.scores_of({}, values) == (1, named)
    assert inspect_ai.scores_of({}, {}) == (None, {})


def test_tau2s_arm_is_the_model_and_what_is_not_its_default():
    agent = {"implementation": "llm_agent", "llm": "gpt-4.1", "llm_args": {"temperature": 0.0, "seed": 1, "timeout": 5}}
    assert tau2.arm_of({"agent_info": agent, "retrieval_config": None}) == "gpt-4.1"
    agent |= {"implementation": "llm_agent_solo", "llm_args": {"temperature": 0.7, "api_base": "http://127.0.0.1:1"}}
    assert tau2.arm_of({"agent_info": agent, "retrieval_config": "bm25"}) == (
        "gpt-4.1 agent=llm_agent_solo retrieval=bm25 temperature=0.7"
    )
