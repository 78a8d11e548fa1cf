"""`scores import` on what the real harnesses write, in runs that no adapter saw and in runs that one did."""

import json
import os
import shutil
from pathlib import Path
from statistics import mean

import pytest

from optin.environments import environment
from optin.sweeps import EVALS, sweep
from rig import needs_program

pytestmark = [pytest.mark.optin, pytest.mark.isolated]

ONE_BY_ONE = ("--max-samples", "1", "--max-tasks", "1")


@pytest.fixture(scope="module")
def program(request):
    """A harness's command. Its environment is built before a test leaves the network."""
    if request.param == "tau2" and not os.environ.get("TAU2_CHECKOUT"):
        pytest.skip("set TAU2_CHECKOUT to a clone of github.com/sierra-research/tau2-bench")
    needs_program("micromamba")
    return environment(request.param) / request.param


def using(name):
    return pytest.mark.parametrize("program", [name], indirect=True)


async def answer(site, *words):
    status, output, errors = await site.cli(*words, "--format", "json")
    assert status == 0, errors
    return json.loads(output)


async def imported(site, run, *paths):
    """Import the files, and return the receipt's arms that have a name."""
    status, output, errors = await site.cli("scores", "import", *paths, "--run", run)
    assert status == 0, errors
    print(output)
    return {arm["arm"]: arm for arm in (await answer(site, "receipt", run))["arms"] if arm["arm"]}


async def scores_in(site, run):
    async with site.ledger() as ledger:
        return {(each.case, each.arm): (each.score, each.scores) for each in ledger.reader.case_reports(run)}


async def check_rerun(site, bare, adapted):
    """Import the files of the runs `bare` and `adapted`, which did the same. Return the arms of `bare`."""
    for run, others in (("bare", adapted), ("adapted", bare)):
        status, _, errors = await site.cli("scores", "import", *others, "--run", run)
        assert status == 2 and "is of another run" in errors
    assert await scores_in(site, "bare") == {}

    adapters = await scores_in(site, "adapted")
    await imported(site, "adapted", *adapted)
    arms = await imported(site, "bare", *bare)
    assert await scores_in(site, "bare") == await scores_in(site, "adapted") == adapters
    assert all(arm["score_is_complete"] for arm in arms.values())
    return arms


@using("inspect")
async def test_inspects_logs_give_the_adapters_cases_and_inspects_scores(sealed, program):
    shutil.copy(EVALS / "inspect_task.py", sealed.folder)
    options = "--model openai/gpt-4o,anthropic/claude-sonnet-4-5 --model-role user=openai/gpt-4o --epochs 2 -T count=4"
    command = (program, "eval", "inspect_task.py", "--display", "none", *options.split())
    await sweep(sealed, "bare", "--no-adapters", "--", *command, "--log-dir", "bare")
    await sweep(sealed, "adapted", "--", *command, "--log-dir", "adapted", "--log-format", "json")

    bare, adapted = (list(sealed.folder.glob(logs)) for logs in ("bare/*.eval", "adapted/2*.json"))
    arms = await check_rerun(sealed, bare, adapted)
    logs = [json.loads(path.read_text()) for path in adapted]
    assert {name.split()[0]: arm["score"]["mean"] for name, arm in arms.items()} == {
        log["eval"]["model"]: log["results"]["scores"][0]["metrics"]["accuracy"]["value"] for log in logs
    }
    assert [arm["cost_usd"] for arm in arms.values()] == [None, None]  # no call says whose it is

    await sweep(
        sealed, "cut", "--no-adapters", "--budget", "all=40calls", "--", *command, "--log-dir", "cut", *ONE_BY_ONE
    )
    arms = await imported(sealed, "cut", *sealed.folder.glob("cut/*.eval"))
    assert 0 < sum(arm["score"]["scored"] for arm in arms.values()) < 16
    assert not (await answer(sealed, "receipt", "cut"))["total"]["score_is_complete"]


@using("tau2")
async def test_tau2s_results_give_the_adapters_cases_and_tau2s_rewards(sealed, program):
    data = sealed.folder / "data"
    data.mkdir()
    (data / "tau2").symlink_to(Path(os.environ["TAU2_CHECKOUT"]).resolve() / "data/tau2")
    sealed.env |= {"TAU2_DATA_DIR": str(data), "TZ": "JST-9"}
    options = "--domain retail --agent-llm gpt-4.1 --user-llm gpt-4.1 --num-trials 2 --task-ids 2 10 24 62"
    await sweep(sealed, "bare", "--no-adapters", "--", program, "run", *options.split(), "--save-to", "bare")
    await sweep(sealed, "adapted", "--", program, "run", *options.split(), "--save-to", "adapted")

    sealed.forks = False  # a process reads TZ as it starts
    bare = data / "simulations/bare/results.json"
    arms = await check_rerun(sealed, [bare], [data / "simulations/adapted"])
    rewards = [each["reward_info"]["reward"] for each in json.loads(bare.read_text())["simulations"]]
    assert arms["gpt-4.1"]["score"] == {"mean": mean(rewards), "scored": 8, "solved": sum(rewards)}
    assert arms["gpt-4.1"]["cost_usd_per_solved"]


@using("promptfoo")
async def test_promptfoos_output_gives_the_extensions_cases_and_promptfoos_pass_rates(sealed, program):
    sealed.env |= {"PATH": f"{program.parent}{os.pathsep}{os.environ['PATH']}", "PROMPTFOO_FAILED_TEST_EXIT_CODE": "0"}
    warm = {"id": "openai:chat:gpt-4o", "config": {"temperature": 1}}
    config = {
        "prompts": ["Refund order {{order}}.", {"raw": "Please refund order {{order}}.", "label": "polite, short"}],
        "providers": ["openai:chat:gpt-4o", warm, {"id": "anthropic:messages:claude-sonnet-4-5", "label": "claude"}],
        "defaultTest": {
            "options": {"provider": "openai:chat:gpt-4o"},
            "assert": [{"type": "llm-rubric", "value": "Is polite about order {{order}}.", "metric": "Tone"}],
        },
        "tests": [
            {"description": "reçu 日本", "vars": {"order": 1, "note": "é\n", "share": 0.5}},
            *({"vars": {"order": order}} for order in (2, 2, 3)),
        ],
    }
    for run, extensions in {"bare": [], "adapted": ["{{ env.LANEMETER_PROMPTFOO }}"]}.items():
        (sealed.folder / "promptfooconfig.json").write_text(json.dumps(config | {"extensions": extensions}))
        await sweep(sealed, run, "--", program, "eval", "--no-cache", "--repeat", "2", "--output", f"{run}.json")

    arms = await check_rerun(sealed, ["bare.json"], ["adapted.json"])
    columns = json.loads((sealed.folder / "bare.json").read_text())["results"]["prompts"]
    assert [arm["score"]["solved"] for arm in arms.values()] == [each["metrics"]["testPassCount"] for each in columns]
    assert {(arm["score"]["mean"], arm["scores"]["Tone"]["mean"]) for arm in arms.values()} == {(0.75, 0.75)}


async def harbor_job(site, program, name, session, *models):
    shutil.copy(EVALS / "harbor_parts.py", site.folder)
    for order in (1, 2, 3, 4):
        task = site.folder / f"tasks/order-{order}"
        for folder in ("environment", "tests"):
            (task / folder).mkdir(parents=True, exist_ok=True)
        (task / "instruction.md").write_text(f"Refund order {order}.")
        for empty in ("task.toml", "environment/Dockerfile", "tests/test.sh"):
            (task / empty).touch()
    site.env |= {"HARBOR_TELEMETRY": "0", "PYTHONPATH": str(site.folder)}
    parts = "-a harbor_parts:Clerk -e harbor_parts:Sandbox --verifier harbor_parts:Checker"
    options = f"-p tasks -k 2 --job-name {name} --ak session={session} {parts}"
    command = (program, "run", *options.split(), *(word for model in models for word in ("-m", model)))
    swept = await sweep(site, name, "--lane", "agent", "--", *command)
    assert (swept.status, len(swept.rows)) == (0, 8 * len(models))


@using("harbor")
async def test_a_harbor_jobs_trials_find_their_sessions(sealed, program):
    await harbor_job(sealed, program, "own", "own", "openai/gpt-4o", "openai/gpt-4.1")
    await harbor_job(sealed, program, "harbors", "harbors", "openai/gpt-4o")
    await harbor_job(sealed, program, "none", "none", "openai/gpt-4o")
    for run in ("harbors", "none"):
        status, _, errors = await sealed.cli("scores", "import", "jobs/own", "--run", run)
        assert status == 2 and "is of another run" in errors

    for run, path in {"own": "jobs/own", "harbors": "jobs/harbors/result.json", "none": "jobs/none"}.items():
        arms = await imported(sealed, run, path)
        evals = json.loads((sealed.folder / f"jobs/{run}/result.json").read_text())["stats"]["evals"]
        assert len(arms) == len(evals)
        for key, theirs in evals.items():
            model = key.split("__")[1]
            [means] = theirs["metrics"]
            arm = arms[f"clerk openai/{model} session={run}"]
            assert {name: each["mean"] for name, each in arm["scores"].items()} == pytest.approx(means)
            assert arm["score"] == pytest.approx({"mean": means["reward"], "scored": theirs["n_trials"], "solved": 4})
            assert not arm["score_is_complete"]
            costs = [row.cost_nanousd for row in await sealed.rows(run=run) if row.request_model == model]
            assert float(arm["cost_usd"]) == sum(costs) / 10**9
