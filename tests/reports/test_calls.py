from reports.calls import row


def test_top_lists_the_most_expensive_calls_first(cli, fill):
    fill(*(row(usd=usd, case=f"c{usd}") for usd in ("0", "2", None, "3")))
    assert [line.split(",")[4] for line in cli("calls", "--top", "3", "--format", "csv").out.splitlines()[1:]] == [
        "c3",
        "c2",
        "cNone",
    ]


def test_long_names_that_differ_at_their_ends_stay_apart(cli, fill, monkeypatch):
    monkeypatch.setenv("COLUMNS", "130")
    fill(*(row(run=f"{'nightly-' * 8}{end}", case=f"{'task-' * 8}{end}") for end in "ab"))
    _, *lines = cli("calls").out.splitlines()
    for line, end in zip(lines, "ab", strict=True):
        assert len(line) <= 130 and f"-{end} / task-" in line and line.count(f"-{end} ") == 2
