"""Kiln's eval runner on simulated conversations, knowing nothing of lanemeter. Prints what Kiln saved.

Each argument is the model of a run configuration.
"""

import asyncio
import json
import os
import sys
import tempfile
from pathlib import Path

from kiln_ai.adapters.eval.eval_runner import EvalRunner
from kiln_ai.datamodel import Project, Task
from kiln_ai.datamodel import eval as evals
from kiln_ai.datamodel.eval_splits import resolve_split
from kiln_ai.datamodel.run_config import KilnAgentRunConfigProperties
from kiln_ai.datamodel.task import TaskRunConfig
from kiln_ai.utils.config import Config

CUSTOM = "openai_compatible"

# Straight to the provider, as Kiln's settings would have it.
house = {"name": "house", "base_url": os.environ["HOUSE_URL"], "api_key": "no-key"}
Config.shared().openai_compatible_providers = [house]


def saved(model):
    model.save_to_file()
    return model


def conversation(task, order):
    data = evals.MultiTurnSyntheticEvalInputData(
        first_message=evals.UserMessage(text=f"Refund order {order}."),
        synthetic_user_info=evals.SyntheticUserInfo(persona="A buyer.", goal=f"A refund of order {order}."),
        drive_config=evals.MultiTurnDriveConfig(model_name="house::user-model", model_provider=CUSTOM, turns=2),
    )
    return saved(evals.EvalInput(id=str(100 + order), parent=task, data=data))


def run_config(task, model):
    agent = KilnAgentRunConfigProperties(
        model_name=f"house::{model}",
        model_provider_name=CUSTOM,
        prompt_id="simple_prompt_builder",
        structured_output_mode="default",
    )
    return saved(TaskRunConfig(name=f"With {model}".replace(".", ""), parent=task, run_config_properties=agent))


async def main(folder):
    project = saved(Project(name="shop", path=folder / "project.kiln"))
    task = saved(Task(name="refunds", instruction="Handle refunds politely.", parent=project, turn_mode="multiturn"))
    run_configs = {each.id: each for each in (run_config(task, model) for model in sys.argv[1:])}
    items = {each.id: each for each in (conversation(task, order) for order in range(12))}
    quality = evals.Eval(
        name="quality",
        parent=task,
        output_scores=[
            evals.EvalOutputScore(name="helpful", type="pass_fail"),
            evals.EvalOutputScore(name="Tone", type="five_star"),
        ],
        splits={"test": evals.EvalInputSplit(filter_id="all")},
    )
    properties = evals.LlmJudgeProperties(
        model_name="house::judge-model",
        model_provider=CUSTOM,
        prompt_template="{{ task_input }} Did this help? {{ final_message }}",
    )
    judge = saved(evals.EvalConfig(name="judge", parent=saved(quality), config_type="v2", properties=properties))

    runner = EvalRunner([judge], list(run_configs.values()), "task_run_eval", resolve_split(task, quality, "test"))
    async for _ in runner.run():
        pass
    results = [
        {
            "item": run.eval_input_id,
            "run_config": run_configs[run.task_run_config_id].name,
            "said": items[run.eval_input_id].data.first_message.text,
            "scores": run.scores,
            "judge": run.eval_usage.model_dump(exclude={"total_llm_latency_ms"}),
        }
        for run in judge.runs()
    ]
    print(json.dumps(results))


with tempfile.TemporaryDirectory() as name:
    asyncio.run(main(Path(name)))
