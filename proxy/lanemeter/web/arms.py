"""The table of a run's arms."""

from typing import NamedTuple

from lanemeter.reports.arms import Arm, arm_notes, best_first
from lanemeter.reports.formatting import Note, show_arm
from lanemeter.reports.receipt import Receipt
from lanemeter.web.rendering import MAX_ARMS, side_parameter

_MAX_SCORE_COLUMNS = 4  # besides the headline; more are listed under each arm's name


class ArmRow(NamedTuple):
    """One arm, and the names of those that beat it."""

    arm: Arm
    beaten_by: list[str]


class ArmsTable(NamedTuple):
    """The best arms first."""

    rows: list[ArmRow]
    score_columns: list[str]
    notes: list[Note]
    choices: dict[str, str]  # the arms that can be compared, by their parameters

    @property
    def has_redone(self) -> bool:
        return any(row.arm.redone.known != 0 for row in self.rows)


def arms_table(receipt: Receipt) -> ArmsTable | None:
    """Return the table, or None for a run that has only one arm."""
    if len(receipt.arms) < 2:
        return None
    arms = best_first(receipt.arms)[:MAX_ARMS]
    rows = [
        ArmRow(arm, [show_arm(other.name) for other in arm.beaten_by(receipt.arms)]) for arm in arms
    ]
    named = {name for arm in arms for name in arm.named_scores}
    labels = sorted({label for arm in arms for label, _ in arm.other_scores} - named)
    labels += sorted(named)
    return ArmsTable(
        rows,
        score_columns=labels if len(labels) <= _MAX_SCORE_COLUMNS else [],
        notes=list(arm_notes(receipt.run, receipt.arms)),
        choices={
            side_parameter(receipt.run, arm.name): show_arm(arm.name)
            for arm in arms
            if arm.total.calls
        },
    )
