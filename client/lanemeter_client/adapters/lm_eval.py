"""The adapter for lm-evaluation-harness, which has no hooks.

A case is `task/document`, and its score is the first metric that the task averages. A model is
handed prompts, not documents, so a request has a case only if all its prompts are one document's.
"""

from __future__ import annotations

import collections
import functools
import numbers
from collections.abc import Hashable, Iterable
from contextvars import ContextVar
from types import ModuleType
from typing import TYPE_CHECKING, Any

from lanemeter_client import scope
from lanemeter_client.adapters import Invocation, intercept
from lanemeter_client.cases import report_case_count, report_ending
from lanemeter_client.names import case_name

if TYPE_CHECKING:
    from lanemeter_client.scope import Scope

HARNESS = "lm_eval"

_AVERAGES = ("mean", "nanmean")


class _Documents:
    """The documents of one evaluation, as far as they have been sent to a model behind an API."""

    def __init__(self, chosen: dict[str, list[int]]) -> None:
        self._chosen = chosen  # by task: the documents that --samples names
        self.cases_by_prompt: dict[Hashable, set[str]] = collections.defaultdict(set)
        self.unanswered: collections.Counter[str] = collections.Counter()  # prompts, by case
        self.tasks: set[str] = set()
        self.last_batch: list[Any] = []  # the cache keys of a request for log-likelihoods

    def name(self, instance: Any) -> str:
        """Return the case's name as in the harness's log. `doc_id` counts only chosen documents."""
        chosen = self._chosen.get(instance.task_name)
        number = chosen[instance.doc_id] if chosen else instance.doc_id
        return case_name(f"{instance.task_name}/{number}")

    def prompts(self, arguments: dict[str, Any]) -> list[Any]:
        """Return a request's prompts. If it holds tokens, their text is in its cache keys."""
        keys = arguments.get("cache_keys")  # only concurrent requests are given theirs
        if not arguments["generate"]:
            return list(keys or self.last_batch)
        return [key[0] for key in keys] if keys else list(arguments["messages"])

    def case_of(self, prompts: Iterable[object]) -> Scope:
        cases = set()
        for prompt in prompts:
            is_tokens = not isinstance(prompt, Hashable)
            if is_tokens or prompt not in self.cases_by_prompt:
                return {}
            cases |= self.cases_by_prompt[prompt]
        return {"case": cases.pop()} if len(cases) == 1 else {}


_DOCUMENTS: ContextVar[_Documents | None] = ContextVar("lanemeter_lm_eval_documents", default=None)


def adapt_evaluator(evaluator: ModuleType) -> None:
    intercept(HARNESS, evaluator, "evaluate", labels=_start, after=lambda _: _DOCUMENTS.set(None))


def adapt_api_models(api_models: ModuleType) -> None:
    api = api_models.TemplateAPI
    intercept(HARNESS, api, "generate_until", labels=functools.partial(_index, generate=True))
    intercept(HARNESS, api, "loglikelihood", labels=functools.partial(_index, generate=False))
    intercept(HARNESS, api, "model_call", labels=_case, after=_count_answers)
    intercept(HARNESS, api, "amodel_call", labels=_case, after=_count_answers)
    intercept(HARNESS, api, "batch_loglikelihood_requests", after=_note_batch)


def _start(arguments: dict[str, Any]) -> Scope:
    documents = _Documents(chosen=arguments.get("samples") or {})
    _DOCUMENTS.set(documents)
    for task in arguments["task_dict"].get("tasks", {}).values():
        _follow_scoring(task, documents)
    return {"role": "agent"}


def _index(arguments: dict[str, Any], *, generate: bool) -> Scope:
    documents = _DOCUMENTS.get()
    if documents is not None:
        for instance in arguments["requests"]:
            prompt = instance.args[0] if generate else tuple(instance.args)
            case = documents.name(instance)
            documents.cases_by_prompt[prompt].add(case)
            documents.unanswered[case] += 1
            documents.tasks.add(instance.task_name)
        report_case_count(len(documents.unanswered))
    return {}


def _note_batch(invocation: Invocation) -> None:
    """Where requests are sent one at a time, each is prepared just before it is sent."""
    documents = _DOCUMENTS.get()
    if documents is not None and invocation.error is None:
        _tokens, _context_lengths, documents.last_batch = invocation.result


def _case(arguments: dict[str, Any]) -> Scope:
    documents = _DOCUMENTS.get()
    return {} if documents is None else documents.case_of(documents.prompts(arguments))


def _count_answers(invocation: Invocation) -> None:
    """Scores come only at the end, and a budget must know sooner which cases are still running."""
    documents = _DOCUMENTS.get()
    case = scope.current().get("case")
    if documents is None or case is None or case not in documents.unanswered or invocation.error:
        return
    documents.unanswered[case] -= len(documents.prompts(invocation.arguments))
    if documents.unanswered[case] == 0:
        report_ending(scope.current(), "finished")


def _follow_scoring(task: Any, documents: _Documents) -> None:
    """A task scores its documents in the order of its instances, then again for each filter."""
    unscored: collections.deque[str] = collections.deque()

    def queue_documents(invocation: Invocation) -> None:
        if documents is _DOCUMENTS.get():  # the task may be used again by a later evaluation
            sent = [each for each in task.instances if each.task_name in documents.tasks]
            unscored.extend(dict.fromkeys(documents.name(each) for each in sent))

    def report(invocation: Invocation) -> None:
        if not unscored:
            return
        case = unscored.popleft()
        score = _score(invocation.result or {}, task.aggregation())
        if score is not None:
            report_ending({**scope.current(), "case": case}, "finished", score)

    intercept(HARNESS, task, "apply_filters", after=queue_documents)
    intercept(HARNESS, task, "process_results", after=report)


def _score(metrics: dict[str, Any], aggregations: dict[str, Any]) -> float | None:
    """Return the first averaged metric. One like BLEU or perplexity has no value for a document."""
    for metric, value in metrics.items():
        is_averaged = getattr(aggregations.get(metric), "__name__", None) in _AVERAGES
        if is_averaged and isinstance(value, numbers.Real):
            return float(value)
    return None
