"""Keeps the arms of a run level, so that a sweep which a budget cuts can still be compared.

An arm *owes* a case for each id that another arm has started and it has not. A case with a new id
needs money for all that is owed, and for that id in every arm. A case that is owed needs only its
own, and queues apart, so an arm that is behind never waits for one that is ahead.
"""

from collections import Counter

from lanemeter.budgets.balances import Bucket

MAX_IDS = 20_000  # how many are remembered


class ArmProgress:
    """Which ids each arm of one run has started."""

    def __init__(self) -> None:
        self._arms_by_id: dict[str | None, set[str]] = {}  # oldest first
        self._started: Counter[str] = Counter()  # by arm: how many of those ids
        self._has_run: set[str] = set()  # the arms that have ever started a case
        self._level: set[str] = set()  # the arms that are kept level, since they share ids
        self._unserved: set[str] = set()  # the arms whose latest new case has not started

    @property
    def owed(self) -> Counter[str]:
        """How many cases each arm owes."""
        return +Counter({arm: len(self._arms_by_id) - self._started[arm] for arm in self._level})

    @property
    def awaits_first_case(self) -> bool:
        """Whether an arm that owes cases has started none, so that nothing shows their cost."""
        return not self._has_run.issuperset(self.owed)

    @property
    def has_moved_on(self) -> bool:
        """Whether every arm that owes cases is asking to start others, as if in another order."""
        return self._unserved.issuperset(self.owed)

    def is_owed(self, case: Bucket) -> bool:
        return case.arm in self._level and case.case in self._arms_by_id

    def cases_needed(self, case: Bucket) -> Counter[str]:
        """Return the cases, by arm, that there must be money for if this one is to start."""
        if case.arm not in self._level or self.is_owed(case):
            return Counter([case.arm])
        return self.owed + Counter(self._level)

    def same_id_in_other_arms(self, case: Bucket) -> list[Bucket]:
        return [case._replace(arm=arm) for arm in self._level | self._unserved if arm != case.arm]

    def note_request(self, case: Bucket) -> None:
        """Note that a case has asked to start."""
        self._unserved.add(case.arm)
        self._note_shared_id(case)

    def note_admission(self, case: Bucket) -> None:
        self._unserved.discard(case.arm)
        self.note_started(case)

    def note_failure(self, case: Bucket) -> None:
        """Note that a new case was refused whatever the money, so that no arm waits for its arm."""
        self._unserved.discard(case.arm)
        self._level.discard(case.arm)

    def note_started(self, case: Bucket) -> None:
        """Note that a case has started at some time, perhaps in another process."""
        self._note_shared_id(case)
        self._has_run.add(case.arm)
        arms = self._arms_by_id.setdefault(case.case, set())
        if case.arm not in arms:
            arms.add(case.arm)
            self._started[case.arm] += 1
        if len(self._arms_by_id) > MAX_IDS:
            self._started.subtract(self._arms_by_id.pop(next(iter(self._arms_by_id))))

    def write_off(self) -> None:
        """Stop expecting what is owed, and keep level only the arms that still ask for cases."""
        self._arms_by_id.clear()
        self._started.clear()
        self._level &= self._unserved

    def _note_shared_id(self, case: Bucket) -> None:
        arms = {case.arm, *self._arms_by_id.get(case.case, ())}
        if len(arms) > 1:
            self._level |= arms
