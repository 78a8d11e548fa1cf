"""The adapter for Inspect. A case is `task/sample`, with `#2` for the second epoch."""

from __future__ import annotations

import collections
import functools
import importlib
import math
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from lanemeter_client import scope
from lanemeter_client.adapters import (
    arms,
    intercept,
    is_refusal,
    warn_of_time_limit,
)
from lanemeter_client.cases import (
    case_labels,
    is_command,
    report_case_count,
    report_ending,
    report_resume,
)
from lanemeter_client.patching import adapting, around
from lanemeter_client.proxy import configured_proxy

if TYPE_CHECKING:
    from lanemeter_client.patching import Function
    from lanemeter_client.scope import Scope

HARNESS = "inspect_ai"

_GRADES = {"c": 1.0, "p": 0.5, "i": 0.0, "n": 0.0, "yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}
_STANDARD_LANES = ("agent", "judge", "synthetic_user")
_LIMITS = (
    "message_limit",
    "token_limit",
    "turn_limit",
    "time_limit",
    "working_limit",
    "cost_limit",
)


def arm_of(spec: Mapping[str, Any], plan: Mapping[str, Any] | None = None) -> str:
    """Return the arm of a log's `eval`: its model, and what the task was given from outside.

    What a task sets for itself is left out, so that different tasks share an arm. Give the log's
    `plan` only for twins: variants of one task, made by `task_with`, that nothing else tells apart.
    """
    roles = {role: _model_names(models) for role, models in (spec.get("model_roles") or {}).items()}
    settings = dict(spec.get("model_generate_config") or {})
    if plan:
        settings.update(each for each in plan["config"].items() if each[1] is not None)
    words = [
        spec["model"],
        *arms.arguments(spec.get("task_args_passed")),
        *arms.arguments({"solver": (spec.get("solver") or "").rpartition("@")[2] or None}),
        *arms.arguments(spec.get("solver_args_passed")),
        *arms.model_settings(settings),
        *arms.model_settings(spec.get("model_args")),
        *(f"{role}={names}" for role, names in sorted(roles.items())),
    ]
    if plan:
        steps = [(step["solver"], step.get("params_passed")) for step in plan["steps"]]
        limits = [spec["config"].get(name) for name in _LIMITS]
        words.append(f"plan={arms.digest([steps, limits])}")
    return " ".join(words)


def _model_names(models: Any) -> str:
    return "+".join(each["model"] for each in (models if isinstance(models, list) else [models]))


def scores_of(
    spec: Mapping[str, Any], values: Mapping[str, Any]
) -> tuple[float | None, dict[str, float]]:
    """Return a sample's headline score and its named ones, from each scorer's `value`.

    The headline is from the task's headline scorer, which by default is its first.
    """
    named = {}
    for scorer, value in values.items():
        if isinstance(value, Mapping):
            named.update({f"{scorer}/{key}": _number(each) for key, each in value.items()})
        else:
            named[scorer] = _number(value)

    declared = spec.get("headline_metric") or {}
    scorers = [
        each.get("score_name") or each["name"].rpartition("/")[2]
        for each in spec.get("scorers") or ()
    ]
    headline = declared.get("scorer") or next(iter(scorers or values), "")
    if isinstance(values.get(headline), Mapping):
        headline += f"/{declared.get('score') or next(iter(values[headline]), '')}"
    return named.get(headline), {name: each for name, each in named.items() if each is not None}


def adapt(inspect_ai: ModuleType) -> None:
    # The hooks wait for a task, or else every command of Inspect would print that they are on.
    intercept(HARNESS, inspect_ai.Task, "__init__", after=lambda _: _register_hooks())
    model = importlib.import_module("inspect_ai.model").Model
    intercept(HARNESS, model, "generate", labels=_role)
    intercept(HARNESS, model, "compact", labels=_role)
    _continue_after_refusals()


@functools.cache
def _register_hooks() -> None:
    hooks = importlib.import_module("inspect_ai.hooks")
    register = hooks.hooks(
        name="lanemeter", description="Tells lanemeter each call's sample, and each sample's score"
    )
    register(type("LanemeterHooks", (_SampleHooks, hooks.Hooks), {}))


def _continue_after_refusals() -> None:
    """Act as --continue-on-fail, for refusals alone. The log says `error`, so a retry runs them."""

    @around(importlib.import_module("inspect_ai._eval.task.error").SampleErrorHandler, "__call__")
    def handle(original: Function, handler: object, error: BaseException, **options: Any) -> Any:
        outcome = original(handler, error, **options)
        with adapting(HARNESS):
            if is_refusal(error):
                logged, _raised = outcome
                return logged, None
        return outcome


def _role(arguments: dict[str, Any]) -> Scope:
    """Whatever a scorer calls is the judge, unless the user made a lane for its role."""
    role = arguments["self"].role
    if role is None:
        return {}
    current = scope.current()
    proxy = configured_proxy()
    has_own_lane = proxy is not None and role in proxy.lanes and role not in _STANDARD_LANES
    if current.get("role") != "judge" or has_own_lane:
        return {"role": role}
    if role == "grader":
        return {}
    return {"tags": {"role": role, **current.get("tags", {})}}


class _SampleHooks:
    """Inspect's hooks. Each sample runs in its own task, whose scope they set."""

    def __init__(self) -> None:
        self._specs: dict[str, Any] = {}  # by eval id
        self._names: dict[str, str] = {}  # by eval id: the task's part of a case's name
        # For each task, the one variant whose cases use the task's name with nothing added.
        self._plain_names: dict[str, str | None] = {}
        self._counts: dict[str, int] = {}  # by name, so that a retry is not counted again
        self._tasks = 0
        self._unstarted = 0

    def needs_full_sample(self) -> bool:
        return False

    async def on_run_start(self, data: Any) -> None:
        with adapting(HARNESS):
            self._tasks = len(data.task_names)
            self._unstarted = self._tasks
            for task, count in collections.Counter(data.task_names).items():
                if count > 1:
                    self._plain_names.setdefault(task, None)

    async def on_run_end(self, data: Any) -> None:
        with adapting(HARNESS):
            has_every_log = len(data.logs) >= self._tasks > 0  # a retry skips a task that has none
            if is_command("inspect", "eval-set"):
                report_resume([], keeps_arguments=True)
            elif is_command("inspect", "eval", "eval-retry") and has_every_log:
                report_resume(_retry_words(data.logs), keeps_arguments=False)

    async def on_task_start(self, data: Any) -> None:
        with adapting(HARNESS):
            spec = data.spec
            name = self._name(spec)
            self._specs[data.eval_id] = spec
            self._names[data.eval_id] = name
            self._counts[name] = len(spec.dataset.sample_ids or ()) * (spec.config.epochs or 1)
            self._unstarted -= 1
            if self._unstarted <= 0:  # until then, the sum would be too low
                report_case_count(sum(self._counts.values()))
            if spec.config.time_limit or spec.config.working_limit:
                warn_of_time_limit("Inspect's time limit")

    def _name(self, spec: Any) -> str:
        """A task that runs with several models or arguments has those in its name."""
        arguments = [f"{name}={value}" for name, value in sorted(spec.task_args_passed.items())]
        variant = " ".join([spec.model, *arguments])
        if self._plain_names.setdefault(spec.task, variant) == variant:
            return str(spec.task)
        return f"{spec.task}[{variant}]"

    def _case(self, eval_id: str, sample: Any) -> Scope:
        return case_labels(f"{self._names[eval_id]}/{sample.id}", trial=sample.epoch)

    async def on_sample_init(self, data: Any) -> None:
        with adapting(HARNESS):
            scope.change(**self._case(data.eval_id, data.summary))
            scope.change(role="agent")

    async def on_sample_attempt_start(self, data: Any) -> None:
        scope.change(role="agent")  # the attempt before may have got as far as scoring

    async def on_sample_scoring(self, data: Any) -> None:
        scope.change(role="judge")

    async def on_before_model_generate(self, data: Any) -> None:
        """A batch is sent from the task of the sample that opens it, which must not pay for all."""
        with adapting(HARNESS):
            if data.config.batch:
                scope.leave_case()

    async def on_sample_end(self, data: Any) -> None:
        with adapting(HARNESS):
            sample = data.sample
            score = _score(sample.scores, self._specs[data.eval_id])
            case = self._case(data.eval_id, sample)
            report_ending(case, "error" if sample.error else "finished", score)


def _retry_words(logs: Any) -> list[str]:
    """Return the arguments of a retry. Logs that succeeded stay in, so cases keep their names."""
    paths = [log.location.removeprefix(f"{Path.cwd()}/") for log in logs]
    folder = paths[0].rpartition("/")[0] or "."  # it may be a URL
    words = ["eval-retry", *paths]
    if folder != "logs":  # where a retry writes, wherever it read
        words += ["--log-dir", folder]
    return words


def _score(scores: Mapping[str, Any] | None, spec: Any) -> float | None:
    """Return the score from the task's headline scorer, which by default is its first."""
    if not scores:
        return None
    headline = getattr(spec, "headline_metric", None)
    first_scorer = spec.scorers[0].name.rpartition("/")[2] if spec.scorers else next(iter(scores))
    score = scores.get(getattr(headline, "scorer", None) or first_scorer)
    value = None if score is None else score.value
    if isinstance(value, Mapping):
        value = value.get(getattr(headline, "score", None) or next(iter(value), None))
    return _number(value)


def _number(value: Any) -> float | None:
    """Read a value as Inspect's metrics do, except that an unreadable one is None rather than 0."""
    if isinstance(value, str) and value.lower() in _GRADES:
        return _GRADES[value.lower()]
    try:
        number = float(value)
    except (TypeError, ValueError):
        return None
    return number if math.isfinite(number) else None  # Inspect uses NaN for unscored
