"""What an eval says about its cases.

The eval's own code calls `case`, `lane`, `tags` and `score`. Adapters call the `report_` functions,
which tell the proxy what no call can show: endings, scores, the number of cases and how to resume.
"""

from __future__ import annotations

import contextlib
import math
import os
import sys
import time
from collections.abc import Iterator

from lanemeter_client import scope
from lanemeter_client.names import arm_name, case_name, trial_name
from lanemeter_client.patching import REPORTING, warn_once

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Literal, SupportsFloat

    from lanemeter_client.scope import Scope

    Ended = Literal["finished", "error"]


@contextlib.contextmanager
def case(id: object, arm: object = None, trial: int | None = None) -> Iterator[None]:  # noqa: A002
    """Put the block's calls in this case, which ends `finished`, or `error` if the block raises.

    `arm` is what is being tried on the sample `id`, such as a model. Trials count from 1.
    """
    ended: Ended = "error"
    labels: Scope = {**case_labels(id, arm=arm, trial=trial), "tagged_arms": []}
    with scope.changed(**labels):
        entered = scope.current()
        try:
            yield
            ended = "finished"
        finally:
            for each in entered["tagged_arms"] or [scope.arm_of(entered)]:
                report_ending({**entered, "arm": each}, ended)


@contextlib.contextmanager
def lane(name: str) -> Iterator[None]:
    """Put the block's calls in this lane, unless a call names its own."""
    with scope.changed(lane=name):
        yield


@contextlib.contextmanager
def tags(**pairs: object) -> Iterator[None]:
    """Add these tags to the block's calls, beside the tags of the enclosing blocks."""
    outer = scope.current()
    added = {name: str(value) for name, value in pairs.items()}
    tagged_arms = outer.get("tagged_arms", [])
    if added.get("arm") and "arm" not in outer and added["arm"] not in tagged_arms:
        tagged_arms.append(added["arm"])
    with scope.changed(tags={**outer.get("tags", {}), **added}):
        yield


def score(number: SupportsFloat, name: str | None = None) -> None:
    """Score the current case, replacing any earlier score of that name. True is 1 and False is 0.

    The score with no name is the headline, which says whether the case is solved.
    """
    if name is None:
        report_scores(scope.current(), number)
    else:
        report_scores(scope.current(), named={name: number})


def case_labels(sample: object, *, arm: object = None, trial: object = None) -> Scope:
    """Return the changes to the scope that put calls in one trial of a sample, in one arm."""
    labels: Scope = {"case": case_name(sample) if trial is None else trial_name(sample, trial)}
    if arm_name(arm):
        labels["arm"] = arm_name(arm)
    return labels


def new_attempt() -> int:
    """Return the scope's `attempt`, for a harness that is about to run a case from its start.

    Whatever the case spent before then is shown as paid twice.
    """
    return time.time_ns() // 1000


def report_ending(
    labels: Scope,
    ended: Ended,
    score: SupportsFloat | None = None,
    named: Mapping[str, SupportsFloat] | None = None,
) -> None:
    """Report how the case of these labels ended, with its headline score and its named ones."""
    fields = _score_fields(labels["case"], score, named or {})
    _send("/lanemeter/cases", {**_case_fields(labels), "ended": ended, **fields})


def report_scores(
    labels: Scope,
    score: SupportsFloat | None = None,
    named: Mapping[str, SupportsFloat] | None = None,
) -> None:
    if not os.environ.get("LANEMETER_URL"):
        return
    if "case" not in labels:
        warn_once("a score with no case was dropped", "score() was called outside `with case(...)`")
        return
    if score is None and not named:
        score = math.nan  # which is warned of
    if fields := _score_fields(labels["case"], score, named or {}):
        _send("/lanemeter/cases", {**_case_fields(labels), **fields})


def report_case_count(count: int) -> None:
    _send("/lanemeter/runs", {"cases": count})


def is_command(program: str, *subcommands: str) -> bool:
    """Return whether this process is a harness's own command, and not a script that imports it."""
    if len(sys.argv) < 2:
        return False
    return _program() == program and sys.argv[1] in subcommands


def report_resume(words: list[str], *, keeps_arguments: bool) -> None:
    """Report the arguments that would resume this command, after or in place of its own.

    The process's own arguments are only counted, since they may hold a secret.
    """
    resume = {
        "program": _program(),
        "arguments": len(sys.argv) - 1,
        "keeps_arguments": keeps_arguments,
        "words": words,
    }
    _send("/lanemeter/runs", {"resume": resume})


def _program() -> str:
    return sys.argv[0].rpartition(os.sep)[2]


def _case_fields(labels: Scope) -> dict[str, object]:
    arm = arm_name(scope.arm_of(labels))
    return {"case": labels["case"], "arm": arm} if arm else {"case": labels["case"]}


def _score_fields(
    case: str, score: SupportsFloat | None, named: Mapping[str, SupportsFloat]
) -> dict[str, object]:
    fields: dict[str, object] = {}
    if score is not None and (headline := _finite(case, score)) is not None:
        fields["score"] = headline
    numbers = {case_name(name): _finite(case, each) for name, each in named.items()}
    if scores := {name: number for name, number in numbers.items() if number is not None}:
        fields["scores"] = scores
    return fields


def _finite(case: str, score: SupportsFloat) -> float | None:
    try:
        number = float(score)
    except Exception:  # noqa: BLE001 (a tensor, for one, raises RuntimeError)
        number = math.nan
    if not math.isfinite(number):
        warn_once("a score was dropped", f"the score of case {case!r} is not a finite number")
        return None
    return number


def _send(route: str, fields: dict[str, object]) -> None:
    if not os.environ.get("LANEMETER_URL"):
        return
    with REPORTING:
        from lanemeter_client.proxy import Report, configured_proxy, report_queue

        proxy = configured_proxy()
        if proxy is not None:
            report_queue().send(Report(proxy, route, fields))
