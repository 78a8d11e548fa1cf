"""Arms, samples and trials, in every view."""

import re

from lanemeter.cases import CaseReport
from lanemeter_client.names import trial_name
from reports.calls import refused, row
from rig import budget
from web.markup import NAMES, Shown, address, record, visit


async def sweep(site, run, arm, usd, **samples):
    """Record a call and a report for each trial. The named score `miss` is the headline's opposite."""
    scores = {trial_name(name, n): score for name, trials in samples.items() for n, score in enumerate(trials, 1)}
    calls = [row(usd=usd, run=run, case=case, arm=arm, attempt=2, tags={"team": "x"}) for case in scores]
    reports = [
        CaseReport(run, case, 2**60, "finished", score, arm=arm, scores={"miss": 1 - score})
        for case, score in scores.items()
    ]
    await record(site, *calls, reports=reports)


async def three_arms(site):
    """The arm `good` paid twice for one case, and `poor` costs more for less."""
    await site.serve()
    await record(site, row(usd="5", run="r", case="a", arm="good", attempt=1))
    await sweep(site, "r", "good", "2", a=(1, 1), b=(1, 0))
    await sweep(site, "r", "poor", "3", a=(0, 0), b=(1, 0))
    await sweep(site, "r", "cheap", "1", a=(1, 0), b=(0, 1))


def case_links(page):
    return [target for target in page.values_of("a", "href") if "&case=" in target]


async def test_a_run_shows_its_arms_and_no_view_blends_their_scores(site):
    await three_arms(site)
    run = await visit(site, address(run="r"))
    assert re.search(
        r"Arm Score pass\^2 miss Cost Paid twice Per solved "
        r"good .* 0.75 3 of 4 solved 0.5 0.25 \$13.00 \$5.00 \$4.33 "
        r"cheap .* 0.5 2 of 4 solved 0 0.5 \$4.00 - \$2.00 poor beaten .* \$12.00 - \$12.00 Beaten:",
        run.parts["arms"],
    )
    assert "Score" not in run.parts["tiles"] and "solved" not in run.parts["tiles"]
    assert "3 arms - " in (await visit(site, "/lanemeter/")).parts["runs"]
    saved = Shown((await site.cli("report", "--run", "r", "--format", "html"))[1])
    assert saved.parts["arms"].partition("Beaten:")[0] == run.parts["arms"].partition("Beaten:")[0]
    assert "lanemeter compare --run r --tag arm cheap good" in saved.text and saved.tags.isdisjoint({"a", "form"})

    dots = ["[good]: 0.75 at $2.00 a case", "[cheap]: 0.5 at $1.00 a case", "[poor]: 0.25 at $3.00 a case"]
    assert (await visit(site, address("scores"))).tooltips == [f"r {dot}" for dot in dots]
    assert (await visit(site, address("scores", tag="team"))).tooltips == [f"x {dot}" for dot in dots]

    await sweep(site, "single", "good", "1", a=(1, 1), b=(0, 1))
    tiles = (await visit(site, address(run="single"))).parts["tiles"]
    assert tiles.endswith("Score 0.75 3 of 4 solved Per solved case $1.33 all lanes pass^2 0.5 miss 0.25")


async def test_arms_and_runs_are_compared_at_the_plots_cost_and_moved_samples_lead_to_their_cases(site):
    await three_arms(site)
    page = await visit(site, address("compare", a="r\tpoor", b="r\tgood"))
    for each in (page, await visit(site, address("scores"))):
        assert "Costs count all lanes, without what was paid twice" in each.text
    assert re.search(
        r"Total \$12.00 \$8.00 .* per solved \$12.00 \$2.67 .* Score 0.25 0.75 .* pass\^2 0 0.5", page.text
    )
    assert page.parts["moved"].endswith("Sample A B Change a 0 0 0 1 1 1 +1.000")
    identities = [(await visit(site, target)).parts["identity"] for target in case_links(page)]
    assert identities == [f"Arm {arm} , sample a , trial {trial}" for arm in ("poor", "good") for trial in (1, 2)]

    await sweep(site, "later", "good", "1", a=(0, 1), b=(1, 0))
    await sweep(site, "later", "poor", "1", a=(0, 0), b=(1, 0))
    page = await visit(site, address("compare", a="r", b="later", score="miss"))
    assert re.search(r"Score, miss, good 0.25 0.5 \+0.250 .* Score, miss, poor 0.75 0.75 \+0.000", page.text)
    assert page.parts["moved"].endswith("a good 0 0 0 0.5 1 0 +0.500")
    assert {"r\tcheap", "later\tgood", "miss"} < set(page.values_of("option", "value"))
    assert "r has no arm 'god'. Its arms: cheap" in (await visit(site, address("compare", a="r\tgod", b="r"))).text


async def test_a_run_that_mostly_crashed_is_partial_and_ranked_below_whole_ones(site):
    await site.serve()
    await sweep(site, "whole", "", "9", **{f"s{n}": (n % 2,) for n in range(40)})
    await sweep(site, "crashed", "", "1", **{f"s{n}": (1,) for n in range(12)})
    errors = [CaseReport("crashed", f"s{n}", 2**60, "error") for n in range(12, 40)]
    await record(site, *(row(run="crashed", case=each.case) for each in errors), reports=errors)
    page = await visit(site, address("scores"))
    assert re.search(r"1 whole best trade-off 40 .* 2 crashed partial, 12 cases 12 28 ", page.parts["ranking"])
    assert page.values_of("circle", "class") == ["best", "partial hollow"]


async def test_each_arm_of_an_id_has_its_own_view_and_the_list_narrows_to_an_arm_or_a_sample(site):
    await site.serve()
    await sweep(site, "r", "x", "1", a=(1, 0), only=(1,))
    await sweep(site, "r", "y", "2", a=(0, 0))
    await sweep(site, "r", "", "4", a=(1,))
    await sweep(site, "s", "x", "1", only=(1,))
    # A call with no arm belongs to its id's only arm, unless its run has a baseline with none.
    await record(site, row("judge", "8", run="r", case="only"), row("judge", "8", run="s", case="only"))
    totals = {("r", "a", "x"): 1, ("r", "a", "y"): 2, ("r", "a", ""): 4, ("r", "only", "x"): 1}
    for (run, case, arm), usd in (totals | {("s", "only", "x"): 9, ("s", "only", ""): 9}).items():
        page = await visit(site, address(run=run, case=case, arm=arm))
        assert page.parts["tiles"].startswith(f"Total ${usd}.00") and "miss" in page.parts["tiles"]
        assert sum(map(int, re.findall(r"\$(\d+)", page.parts["calls"]))) == usd
    assert "2 cases have this id" in (await visit(site, address(run="r", case="a#2"))).text
    mistyped = await visit(site, address(run="r", case="a#2", arm="z"), 404)
    assert mistyped.links["a#2 [y]"] == address(run="r", case="a#2", arm="y")

    lists = {"arm=y": "a y, a#2 y", "arm=+": "a -", "sample=a&arm=x": "a x, a#2 x", "sample=on": ""}
    for query, expected in lists.items():
        listed = (await visit(site, f"/lanemeter/?run=r&sort=name&{query}")).parts["cases"].partition("Filter")[2]
        assert ", ".join(map(" ".join, re.findall(r"(\S+) (?:[xy] )?(\S) finished", listed))) == expected


async def test_a_case_that_a_session_names_is_listed_with_its_sample(site):
    await site.serve()
    await record(site, row(run="r", case="uuid"), reports=[CaseReport("r", "uuid", 2**60, score=1, alias="task#2")])
    listed = await visit(site, address(run="r", sample="task"))
    assert "uuid task#2 finished" in listed.parts["cases"]
    assert (await visit(site, listed.links["uuid"])).parts["identity"] == "Sample task , trial 2"


async def test_notices_budgets_and_expensive_cases_lead_to_the_case_in_its_own_arm(site):
    await site.serve(budget(per="case", usd=5))
    await sweep(site, "r", "x", "1", a=(1,))
    await sweep(site, "r", "y", "1", b=(1,), c=(1,), d=(1,))
    await record(site, row(usd="6", run="r", case="a", arm="y"), refused(run="r", case="a", arm="y", budget="cap"))
    page = await visit(site, address(run="r", find="nothing"))
    assert case_links(page) == [address(run="r", case="a", arm="y")] * 3
    assert "Stopped: a in y To go on" in page.text and "budget add cap" in page.text


async def test_the_names_of_arms_samples_and_scores_stay_text(site):
    await site.serve()
    for number, name in enumerate(NAMES):
        reports = [CaseReport("r", NAMES[0], 2**60, "finished", number, arm=name, scores={NAMES[0]: number})]
        await record(site, row(run="r", case=NAMES[0], arm=name), reports=reports)
    run = await visit(site, address(run="r"))
    sides = [value for value in run.values_of("option", "value") if "\t" in value]
    compared = await visit(site, address("compare", a=sides[0], b=sides[2], score=NAMES[0]))
    cases = [await visit(site, target) for target in case_links(compared)]
    assert [page.parts["identity"] for page in cases] == [
        f"Arm {name} , sample {NAMES[0]} , trial 1" for name in NAMES[::-2]
    ]
    assert not any("img" in page.tags for page in (run, compared, *cases, await visit(site, address("scores"))))


async def test_many_arms_trials_and_moved_samples_leave_views_bounded(site):
    await site.serve()
    await record(
        site,
        *(row(run="arms", case="a", arm=f"arm-{n}") for n in range(60)),
        reports=[CaseReport("arms", "a", 2**60, "finished", n, arm=f"arm-{n}") for n in range(60)],
    )
    arms = (await visit(site, address(run="arms"))).parts["arms"]
    assert "50 of 60" in arms and "arm-10 " in arms and "arm-9 " not in arms
    assert len((await visit(site, address("scores"))).tooltips) == 50

    for score in (0, 1):
        await sweep(site, "r", f"arm-{score}", "1", many=[score] * 12, **{f"s{n}": (score,) for n in range(24)})
    page = await visit(site, address("compare", a="r\tarm-0", b="r\tarm-1"))
    assert len(case_links(page)) == 2 * (10 + 19)
    assert "many#12" in (await visit(site, page.links["more"].partition("#")[0])).parts["cases"]
    assert len(case_links(await visit(site, page.links["Next"].partition("#")[0]))) == 2 * 5
