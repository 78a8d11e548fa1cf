"""The adapter for Kiln. A case is an eval job, and its score is the mean of its ratings."""

from __future__ import annotations

import importlib
import statistics
from types import ModuleType
from typing import TYPE_CHECKING, Any

from lanemeter_client import scope
from lanemeter_client.adapters import Invocation, in_role, intercept
from lanemeter_client.cases import report_case_count, report_ending, report_scores
from lanemeter_client.names import case_name

if TYPE_CHECKING:
    from lanemeter_client.scope import Scope

HARNESS = "kiln_ai"


def adapt_task(base_adapter: ModuleType) -> None:
    def role(arguments: dict[str, Any]) -> Scope:
        # Kiln runs its own helpers, such as the one that makes up data, as subclasses of Task.
        is_users_task = type(arguments["self"].task) is base_adapter.Task
        return {"role": "agent"} if is_users_task and "role" not in scope.current() else {}

    intercept(HARNESS, base_adapter.BaseAdapter, "invoke_returning_run_output", labels=role)


def adapt_g_eval(g_eval: ModuleType) -> None:
    intercept(HARNESS, g_eval.GEval, "run_eval", labels=in_role("judge"))


def adapt_llm_judge(llm_judge: ModuleType) -> None:
    intercept(HARNESS, llm_judge.LlmJudgeEval, "evaluate", labels=in_role("judge"))


def adapt_synthetic_user(driver: ModuleType) -> None:
    intercept(HARNESS, driver.SyntheticUserDriver, "respond", labels=in_role("synthetic_user"))


def adapt_runner(eval_runner: ModuleType) -> None:
    intercept(HARNESS, eval_runner.EvalRunner, "run_job", labels=_case, after=_after_job)
    intercept(HARNESS, eval_runner.EvalRunner, "collect_tasks", after=_after_collecting)
    intercept(HARNESS, eval_runner.EvalRun, "save_to_file", after=_after_saving)


def _case(arguments: dict[str, Any]) -> Scope:
    """Name the case, adding the ids of the run configuration and the judge if there are several."""
    runner = arguments["self"]
    job = arguments["job"]
    parts = [runner.eval.name, job.item.id]
    if len(runner.run_configs or ()) > 1:
        parts.append(job.task_run_config.id)
    if len(runner.eval_configs) > 1:
        parts.append(job.eval_config.id)
    return {"case": case_name("/".join(parts))}


def _after_job(invocation: Invocation) -> None:
    report_ending(scope.current(), "finished" if invocation.result else "error")


def _after_collecting(invocation: Invocation) -> None:
    if invocation.result:
        report_case_count(len(invocation.result))


def _after_saving(invocation: Invocation) -> None:
    saved = invocation.arguments["self"]
    if "case" not in scope.current() or invocation.error or not saved.scores:
        return
    normalize = importlib.import_module("kiln_ai.datamodel.task_output").normalize_rating
    scales = saved.parent_eval_config().parent_eval().output_scores
    from_0_to_1 = [normalize(saved.scores[each.json_key()], each.type) for each in scales]
    report_scores(scope.current(), statistics.mean(from_0_to_1))
