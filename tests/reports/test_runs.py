from reports.calls import on_plan, refused, row, said


def test_each_run_is_listed_with_what_is_known_of_its_cost(cli, fill):
    fill(on_plan(run="old", at="2026-03-01T00:00"), row(at="2026-03-02T00:00"))
    fill(row(run="r", case="a"), row(usd=None, run="r"), refused(run="r"), said("r", "a", score=1))
    listed = cli("runs", "--format", "json").json["runs"]
    figures = [(run["run"], run["calls"], run["refused"], run["cost_is_complete"]) for run in listed]
    assert figures == [("old", 1, 0, True), (None, 1, 0, True), ("r", 2, 1, False)]
    table = cli("runs")
    assert "no charge" in table.words and table.words.endswith("≥ $0.10 1 1/1 ≥ $0.10")
    assert max(map(len, table.out.splitlines())) <= 80
    assert cli("runs", "--since", "2026-03-10", "--format", "csv").out.splitlines()[1:] == [
        "r,2026-03-15T12:00:00.000000Z,2,1,0,0.1,false,1.0,1,1,0.1,true,ended"
    ]
