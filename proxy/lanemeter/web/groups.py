"""The table of a view's totals, in the groups that `lanemeter report --by` would give."""

from lanemeter.calls import Call
from lanemeter.ledger.selection import Selection
from lanemeter.reports.context import Context, bypassed_requests
from lanemeter.reports.overview import Overview
from lanemeter.reports.totals import GROUPINGS, GroupedTotals, parse_groupings
from lanemeter.text import natural_order

_MAX_TAGS = 50


class Groups:
    """Is shown a view's calls. With no `by`, it keeps the overview's groups, by lane and model."""

    def __init__(self, by: str) -> None:
        self._totals = GroupedTotals(parse_groupings(by)) if by.strip() else None
        self._tags: set[str] = set()

    def add(self, call: Call) -> None:
        if self._totals:
            self._totals.add(call)
        if len(self._tags) < _MAX_TAGS:
            self._tags.update(call.tags)

    def close(self, context: Context, selection: Selection, overview: Overview) -> GroupedTotals:
        if self._totals is None:
            return overview.totals
        self._totals.add_bypassed(bypassed_requests(context.ledger, selection))
        self._totals.close()
        return self._totals

    @property
    def chosen(self) -> str:
        return ",".join(self._totals.by) if self._totals else ""

    @property
    def choices(self) -> dict[str, str]:
        """The label of each value of `by` that the form offers."""
        # In `by`, a comma would end the tag's name.
        tags = [f"tag:{tag}" for tag in sorted(self._tags, key=natural_order) if "," not in tag]
        offered = filter(None, (*GROUPINGS, *tags, self.chosen))
        return {"": "lane and model"} | {by: by for by in offered}
