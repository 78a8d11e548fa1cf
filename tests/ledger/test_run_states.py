from lanemeter.calls import to_datetime
from lanemeter.ledger.ledger import now_us
from reports.calls import pending, refused, row

LATER = "2026-03-15T13:00"


def states(ledger, *runs):
    return [each.state for each in ledger.reader.run_states(runs, now_us()).values()]


async def test_a_run_is_cut_short_only_until_each_refused_call_is_made_good(ledger):
    labels = [{"case": "a"}, {"case": "b", "arm": "x"}, {"lane": "judge", "case": "a"}, {}]
    await ledger.record(refused(run="r", budget="cap", **each) for each in labels)
    await ledger.record([row(run="r", case="b", arm="y", at=LATER), refused(run="early", reason="stopped_early")])
    for each in labels:
        assert states(ledger, "r", "early") == ["cut_short", "ended"]
        await ledger.record([row(run="r", at=LATER, **each)])
    assert states(ledger, "r") == ["ended"]


async def test_a_run_is_running_while_its_process_lives_and_killed_until_it_is_resumed(ledger):
    for process, run in (("serve", None), ("run-1", "left"), ("run-2", "killed"), ("run-3", "quiet")):
        await ledger.join(process, run, [])
    now = f"{to_datetime(now_us()):%Y-%m-%dT%H:%M:%S}"
    await ledger.record(
        [
            row(run="left", process="run-1", at=now),
            pending(run="killed", process="run-2"),
            pending(run="slow", process="serve"),
            row(run="recent", process="serve", at=now),
            row(run="old", process="serve"),
        ]
    )
    await ledger.leave("run-1")
    await ledger._database.write("UPDATE processes SET seen_us = 0 WHERE id = 'run-2'")
    assert states(ledger, "left", "killed", "old") == ["ended", "killed", "ended"]
    assert states(ledger, "quiet", "slow", "recent") == ["running"] * 3
    await ledger.record(
        [row(run="killed", process="run-4"), refused(run="recent", process="serve", budget="b", at=now)]
    )
    assert states(ledger, "killed", "recent") == ["ended", "cut_short"]
