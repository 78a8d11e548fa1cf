"""The adapter for Kiln. A case is an eval job, and its arm is the run configuration's name."""

from __future__ import annotations

import collections
import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

from lanemeter_client import scope
from lanemeter_client.adapters import Invocation, arms, intercept
from lanemeter_client.cases import case_labels, report_case_count, report_ending, report_scores
from lanemeter_client.hooks import Hook, Names

if TYPE_CHECKING:
    from lanemeter_client.scope import Scope

HARNESS = "kiln_ai"


def _role_of_task(names: Names) -> str | None:
    """Kiln runs its own helpers, such as the one that makes up data, as subclasses of Task."""
    users_task = importlib.import_module("kiln_ai.datamodel").Task
    return "agent" if type(names["self"].task) is users_task else None


HOOKS = (
    Hook(
        "kiln_ai.adapters.model_adapters.base_adapter:BaseAdapter.invoke_returning_run_output",
        lane=_role_of_task,
    ),
    Hook("kiln_ai.adapters.eval.g_eval:GEval.run_eval", lane="judge"),
    Hook("kiln_ai.adapters.eval.v2_eval_llm_judge:LlmJudgeEval.evaluate", lane="judge"),
    Hook("kiln_ai.synthetic_user.driver:SyntheticUserDriver.respond", lane="synthetic_user"),
)


def adapt_runner(eval_runner: ModuleType) -> None:
    counts: dict[tuple[str, str], int] = {}  # by eval and arm

    def count(invocation: Invocation) -> None:
        """Kiln leaves out the jobs that it has results for, so a later count may be lower."""
        if invocation.result:
            runner = invocation.arguments["self"]
            jobs = collections.Counter(_arm(runner, job) for job in invocation.result)
            for arm, cases in jobs.items():
                counts[runner.eval.id, arm] = max(cases, counts.get((runner.eval.id, arm), 0))
            report_case_count(sum(counts.values()))

    intercept(HARNESS, eval_runner.EvalRunner, "run_job", labels=_case, after=_after_job)
    intercept(HARNESS, eval_runner.EvalRunner, "collect_tasks", after=count)
    intercept(HARNESS, eval_runner.EvalRun, "save_to_file", after=_after_saving)


def _case(arguments: dict[str, Any]) -> Scope:
    """No attempt is named, since a job that runs again may reuse the conversation that it saved."""
    runner = arguments["self"]
    job = arguments["job"]
    return case_labels(f"{runner.eval.name}/{job.item.id}", arm=_arm(runner, job))


def _arm(runner: Any, job: Any) -> str:
    """Name the run configuration, and the judge if there are several or only judges are tried."""
    words = []
    if job.task_run_config:
        words.append(_name_among(job.task_run_config, runner.run_configs))
    if len(runner.eval_configs) > 1 or not job.task_run_config:
        words.append(f"judge={_name_among(job.eval_config, runner.eval_configs)}")
    is_one_of_several = len(runner.run_configs or ()) > 1 or len(runner.eval_configs) > 1
    return arms.under_users_tag(" ".join(words), is_one_of_several=is_one_of_several)


def _name_among(config: Any, configs: list[Any]) -> str:
    is_shared = sum(each.name == config.name for each in configs) > 1
    return f"{config.name} {config.id}" if is_shared else str(config.name)


def _after_job(invocation: Invocation) -> None:
    report_ending(scope.current(), "finished" if invocation.result else "error")


def _after_saving(invocation: Invocation) -> None:
    """Report each output score on its own scale. The case is solved if all of them pass."""
    saved = invocation.arguments["self"]
    if "case" not in scope.current() or invocation.error or not saved.scores:
        return
    scales = saved.parent_eval_config().parent_eval().output_scores
    passes = all(_passes(saved.scores[each.json_key()], each.type) for each in scales)
    report_scores(scope.current(), passes, saved.scores)


def _passes(score: float, scale: Any) -> bool:
    """Apply Kiln's rule to the nearest rating, since G-Eval gives a mean such as 0.98."""
    rating = importlib.import_module("kiln_ai.datamodel.task_output").TaskOutputRating
    return bool(rating(value=round(score), type=scale).is_high_quality())
