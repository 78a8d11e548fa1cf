"""Writes an agent, an eval set and their configuration, and runs `adk eval`, which imports the metric from here."""

import contextlib
import json
from pathlib import Path

from google.adk.cli import main as adk
from google.adk.evaluation.evaluator import EvalStatus, EvaluationResult, PerInvocationResult
from shop import AGENT, REQUESTS, USER, passes


def helpful(metric, invocations, expected, scenario):
    passed = passes(scenario.starting_prompt)
    return EvaluationResult(
        overall_score=float(passed),
        overall_eval_status=EvalStatus.PASSED if passed else EvalStatus.FAILED,
        per_invocation_results=[PerInvocationResult(actual_invocation=each) for each in invocations],
    )


def main():
    Path("clerk").mkdir(exist_ok=True)
    Path("clerk/__init__.py").write_text("from . import agent")
    Path("clerk/agent.py").write_text(
        f"from google.adk.agents import Agent\nroot_agent = Agent(name='clerk', model='openai/{AGENT}')"
    )
    cases = [
        {"eval_id": f"refund_{number}", "conversation_scenario": {"starting_prompt": each, "conversation_plan": each}}
        for number, each in enumerate(REQUESTS)
    ]
    Path("shop.evalset.json").write_text(json.dumps({"eval_set_id": "shop", "eval_cases": cases}))
    config = {
        "criteria": {"helpful": 0.5},
        "custom_metrics": {"helpful": {"code_config": {"name": "adk_eval.helpful"}}},
        "user_simulator_config": {"model": f"openai/{USER}", "model_configuration": {}, "max_allowed_invocations": 2},
    }
    Path("config.json").write_text(json.dumps(config))
    with contextlib.suppress(SystemExit):  # its status is 1, since some cases fail
        adk(["eval", "clerk", "shop.evalset.json", "--num_runs", "2", "--config_file_path", "config.json"])


if __name__ == "__main__":
    main()
