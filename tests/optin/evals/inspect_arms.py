"""Inspect tasks with two scorers, knowing nothing of lanemeter. Run as a script, it tries variants of them."""

import sys
from pathlib import Path

import inspect_ai
from inspect_ai import Task, task, task_with
from inspect_ai.dataset import Sample
from inspect_ai.model import GenerateConfig
from inspect_ai.scorer import Score, mean, model_graded_qa, scorer
from inspect_ai.solver import generate, system_message

TEMPLATE = "Task: {question}\nSubmission: {answer}\nCriterion: {criterion}\n{instructions}"
FAULTS = Path(__file__).with_name("faults")  # each file there fails one sample's second epoch, once


@scorer(metrics={"*": [mean()]})
def manner():
    async def score(state, target):
        fault = FAULTS / f"{state.model.name}-{state.sample_id}"
        if state.epoch == 2 and fault.exists():
            fault.unlink()
            raise RuntimeError("a passing fault")
        return Score(value={"brief": state.epoch <= state.sample_id, "polite": "P" if state.epoch > 1 else "C"})

    return score


def orders(verb, count, **options):
    samples = [Sample(id=n, input=f"{verb} order {n}. " * 20, target="Done.") for n in range(1, count + 1)]
    return Task(dataset=samples, scorer=[model_graded_qa(TEMPLATE), manner()], **options)


@task
def refunds(tone=None):
    return orders("Refund", 6, solver=[system_message(tone), generate()] if tone else generate())


@task
def returns():
    return orders("Return", 2, config=GenerateConfig(temperature=0.3), message_limit=9)


def variants():
    twins = [refunds(tone="Brief"), task_with(refunds(tone="Brief"), config=GenerateConfig(temperature=1))]
    return [refunds(), returns(), refunds(tone="Be kind, and sign as sk-a-made-up-key."), *twins]


if __name__ == "__main__":
    options = {"limit": 2, "display": "plain", "log_format": "json", "model": "openai/gpt-4o"}
    if sys.argv[1] == "set":
        inspect_ai.eval_set(variants(), "logs", **options)
    else:
        inspect_ai.eval(variants(), **options)
