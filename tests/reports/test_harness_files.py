"""`scores import` on small files in each harness's format. `optin/test_score_files.py` has the real ones."""

import json
import math
import tracemalloc
from datetime import datetime
from pathlib import Path

import pytest

from lanemeter.reports.harness_files import zipfile
from reports.calls import refused, row, said

STARTED = "2026-03-15T11:59:00+00:00"
ENDED = "2026-03-15T12:01:00+00:00"


def save(name, document):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("\ufeff" + json.dumps(document, indent=1), newline="\r\n")
    return name


def save_zip(name, members, compression=zipfile.ZIP_ZSTANDARD):
    with zipfile.ZipFile(name, "w", compression) as archive:
        for member, document in members.items():
            archive.writestr(member, json.dumps(document))
    return name


@pytest.fixture
def imported(cli):
    return lambda *words: cli("scores", "import", *words, "--run", "r")


@pytest.fixture
def receipt(cli):
    return lambda: cli("receipt", "r", "--format", "json").json


@pytest.fixture
def means(receipt):
    return lambda: {arm["arm"]: arm["score"]["mean"] for arm in receipt()["arms"] if arm["score"]["scored"]}


def header(model="openai/m", status="success", **spec):
    usual = {"task": "t", "model": model, "config": {"epochs": 1}, "dataset": {"sample_ids": [1, 2, 3]}}
    return {"status": status, "eval": usual | {"scorers": [{"name": "inspect_ai/match"}]} | spec}


def sample(id_, grade, **fields):
    scores = {"rubric": {"value": {"tone": 0.5, "facts": math.nan}}, "match": {"value": grade}}
    return {"id": id_, "epoch": 1, "scores": scores, "started_at": STARTED, "completed_at": ENDED} | fields


def log(name, *grades, **spec):
    return save(name, header(**spec) | {"samples": [sample(n, grade) for n, grade in enumerate(grades, 1)]})


def test_inspects_logs_score_each_arm_of_a_run_whose_calls_have_no_ids(fill, imported, receipt, means):
    fill(row(run="r", request_model="m"), row(run="r", request_model="big"))
    summaries = [sample(1, "C"), sample(1, "I", epoch=2), sample(2, "C")]
    assert imported(save_zip("m.eval", {"header.json": header(), "summaries.json": summaries})).words == (
        "Imported 3 scores into run r, in 1 arm: openai/m. "
        "The run's calls have no case ids, so these cases have no costs of their own."
    )
    imported(log("big.txt", "P", "N", model="openai/big"))
    assert means() == {"openai/m": 0.75, "openai/big": 0.25}
    assert [arm["cost_usd"] for arm in receipt()["arms"]] == ["0.2", None, None]
    scores = receipt()["arms"][-1]["scores"]
    assert {name: each["mean"] for name, each in scores.items()} == {"match": 0.75, "rubric/tone": 0.5}


def test_a_log_that_was_cut_is_partial_until_its_retry_is_imported(fill, imported, receipt):
    fill(row(run="r"))
    journal = {
        "_journal/start.json": {"eval": header()["eval"]},
        "_journal/summaries/10.json": [sample(1, "C")],
        "_journal/summaries/9.json": [sample(1, "I"), sample(2, "I", error="refused")],
    }
    cut = save_zip("cut.eval", journal, zipfile.ZIP_DEFLATED)
    assert "did not finish 2 cases: t/2 [openai/m], t/3 [openai/m]." in imported(cut).words
    assert (receipt()["total"]["score"]["mean"], receipt()["total"]["score_is_complete"]) == (1, False)
    imported(log("retry.json", "C", "C", "I"))
    imported(cut)
    assert (receipt()["total"]["score"]["scored"], receipt()["total"]["score_is_complete"]) == (3, True)


@pytest.mark.parametrize(
    ("case", "arms", "expected"),
    [
        ("t/1", ["openai/m"], "openai/m"),
        ("1", [""], "openai/m"),
        ("1", ["mine"], "mine"),
        ("t/1", ["mine openai/m", "mine openai/big"], "mine openai/m"),
    ],
)
def test_a_sample_finds_its_calls_under_the_adapters_names_or_the_users(cli, fill, imported, case, arms, expected):
    fill(*(row(run="r", case=case, arm=arm) for arm in arms))
    assert imported(log("m.json", "C")).code == 0
    listed = cli("cases", "--format", "json").json
    assert [(each["case"], each["arm"]) for each in listed if each["score"]] == [(case, expected)]


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ([row(run="r", case="t/1", at=f"2026-03-15T{at}") for at in ("11:58", "12:02")], "made no call while one did"),
        ([row(run="r", request_model="m-mini"), row("judge", run="r", request_model="m")], "but run 'r' called m-mini"),
        ([row(run="r", case="mine")], "names like 't/1 [openai/m]'. Its cases have names like 'mine'."),
        ([row(run="r", case="t/1", arm=arm) for arm in "xy"], "has no arm 'openai/m'"),
        ([row(run="r", case="t/1"), said("r", "t/1", score=0)], "would replace other scores"),
    ],
)
def test_another_runs_log_is_refused_with_the_cause(fill, imported, means, entries, cause):
    fill(*entries)
    before = means()
    result = imported(log("m.json", "C"))
    assert result.code == 2 and cause in result.err
    assert means() == before


def test_a_local_agent_and_a_metered_judge_are_no_other_run(fill, imported, means):
    fill(row("untagged", run="r", request_model="big"))
    imported(save("m.json", header("hf/m") | {"samples": [sample(1, "C", model_usage={"openai/big": {}})]}))
    fill(row("judge", run="r", case="t/1", arm="hf/small"), row(run="r", request_model="another-arms"))
    imported(log("small.json", "I", model="hf/small"))
    assert means() == {"hf/m": 1, "hf/small": 0}


def test_one_bad_file_keeps_the_others_out_and_names_its_cause(fill, imported, means):
    fill(row(run="r"))
    whole = Path(save_zip("whole.eval", {"header.json": header(), "summaries.json": [sample(1, "C")]}))
    Path("half.eval").write_bytes(whole.read_bytes()[:100])
    Path("wide.json").write_text(json.dumps(header()), "utf-16")
    causes = {
        "half.eval": "damaged or cut short",
        "wide.json": "not UTF-8",
        "absent.json": "cannot read absent.json",
        save_zip("book.xlsx", {"xl/workbook.xml": ""}): "not a log of Inspect",
        save_zip("bzip.eval", {"header.json": header()}, zipfile.ZIP_BZIP2): "a way that Inspect does not use",
        save("odd.json", header() | {"samples": [{"id": 1}]}): "not as its harness writes it (KeyError: 'epoch')",
        save("other.json", {"results": {"gsm8k": {}}}): "Nor is it a results file of Inspect",
        save("result.json", {"n_total_trials": 1, "stats": {}}): "trials are not beside it",
        str(Path(save("logs/m.json", header())).parent): "logs/*.eval",
    }
    for name, cause in causes.items():
        result = imported(whole, name)
        assert result.code == 2 and cause in result.err
    assert means() == {}


@pytest.mark.parametrize(("declared", "cause"), [(10**9, "more than 200 MB"), (100, "damaged")])
def test_a_zip_bomb_is_not_unzipped_whatever_size_it_declares(imported, declared, cause):
    with zipfile.ZipFile("bomb.eval", "w", zipfile.ZIP_ZSTANDARD) as archive:
        archive.writestr("header.json", bytes(50 * 10**6))
        archive.getinfo("header.json").file_size = declared
    tracemalloc.start()
    try:
        result = imported("bomb.eval")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert cause in result.err and peak < 25 * 10**6


@pytest.mark.parametrize("in_files", [False, True])
def test_tau2s_trials_count_from_0_and_its_times_are_local(fill, imported, receipt, in_files):
    fill(row(run="r", case="retail/7", arm="m"), row(run="r", case="retail/7#2", arm="m"))
    start, end = (datetime.fromisoformat(at).astimezone().replace(tzinfo=None).isoformat() for at in (STARTED, ENDED))
    simulations = [
        {"task_id": "7", "trial": trial, "start_time": start, "end_time": end, "termination_reason": why}
        | {"reward_info": {"reward": reward, "reward_breakdown": {"DB": 1.0}}}
        for trial, (why, reward) in enumerate([("user_stop", 1.0), ("max_steps", 0.0), ("infrastructure_error", 0.0)])
    ]
    while in_files and simulations:
        save(f"run/simulations/{len(simulations)}.json", simulations.pop())
    info = {"num_trials": 3, "environment_info": {"domain_name": "retail"}, "user_info": {"llm": "u"}}
    info["agent_info"] = {"implementation": "llm_agent", "llm": "m", "llm_args": {"temperature": 0.0}}
    save("run/results.json", {"info": info, "tasks": [{"id": "7"}], "simulations": simulations})

    assert "did not finish 1 case: retail/7#3 [m]." in imported("run").words
    [arm] = receipt()["arms"]
    assert (arm["score"], arm["scores"]["DB"]["mean"]) == ({"mean": 0.5, "scored": 2, "solved": 1}, 1)


def test_promptfoos_columns_are_arms_and_a_judges_silence_is_no_score(fill, imported, means):
    fill(row(run="r"))
    prompts = [{"label": "Say {{x}}", "raw": "Say {{x}}"}, {"label": "polite.txt: Please", "raw": "Please"}]
    columns = [prompt | {"provider": name} for name in ("m", "m", "https://key@host") for prompt in prompts]
    graded = {"testIdx": 0, "testCase": {"vars": {"x": 1}}, "gradingResult": {"componentResults": [{}]}}
    cells = [graded | {"promptIdx": place, "success": place < 3} for place in range(6)]
    silent = {"componentResults": [{"metadata": {"graderError": True}}]}
    cells.append(graded | {"testIdx": 1, "promptIdx": 0, "success": False, "gradingResult": silent})
    summary = {"timestamp": STARTED, "stats": {"durationMs": 120_000}, "prompts": columns, "results": cells}

    assert "did not finish 1 case: test/5041bf1f-2 [m provider-1" in imported(save("out", {"results": summary})).words
    assert means() == {
        "m provider-1 prompt-1": 1,
        "m provider-1 polite.txt": 1,
        "m provider-2 prompt-1": 1,
        "m provider-2 polite.txt": 0,
        "provider-3 prompt-1": 0,
        "provider-3 polite.txt": 0,
    }


def harbor_trial(name, model, rewards, session=None, **fields):
    trial = {"task_name": name.split("__")[0], "trial_name": name, "trial_uri": "", "source": None}
    trial |= {"config": {"agent": {"model_name": model}}, "agent_info": {"name": "codex"}}
    trial |= {"verifier_result": {"rewards": rewards}, "started_at": STARTED, "finished_at": ENDED}
    save(f"job/{name}/result.json", trial | fields)
    if session:
        Path(f"job/{name}/agent").mkdir()
        Path(f"job/{name}/agent/trajectory.json").write_text(json.dumps({"session_id": session, "steps": []}))


def test_harbors_trials_give_their_sessions_a_score_and_an_arm(fill, imported, receipt):
    fill(row(run="r", case="uuid-1", usd="1"), row(run="r", case="a__2__agent", usd="2"))
    fill(refused(run="r", case="uuid-3"), row(run="r", case="uuid-4", usd="4"))
    harbor_trial("a__1", "x", {"reward": 1}, "uuid-1")
    harbor_trial("a__2", "y", {"passed": 0.5})
    harbor_trial("b__3", "y", {"reward": 0}, "uuid-3")
    harbor_trial("b__4", "x", {"reward": 0}, "uuid-4", reward_valid=False)
    save("job/result.json", {"n_total_trials": 4, "stats": {}})

    assert "Name the job's folder" in imported("job/a__1").err
    assert imported("job").words == imported("job/result.json").words
    arms = {arm["arm"]: (arm["score"]["mean"], float(arm["cost_usd"])) for arm in receipt()["arms"]}
    assert arms == {"codex x": (1, 5), "codex y": (0.5, 2)}


def test_harbors_sessions_are_compared_as_trials_of_their_tasks(cli, fill, imported, receipt):
    trials = {"a__1": ("x", 1), "a__2": ("x", 0), "a__3": ("y", 1), "a__4": ("y", 1)}
    for name, (model, reward) in trials.items():
        fill(row(run="r", case=f"{name}__agent", usd="1" if model == "x" else "3"))
        harbor_trial(name, model, {"reward": reward})
    save("job/result.json", {"n_total_trials": 4, "stats": {}})
    imported("job")
    assert [(arm["samples"], arm["pass_k"]["2"]) for arm in receipt()["arms"]] == [(1, 0), (1, 1)]
    record = cli("compare", "--run", "r", "--tag", "arm", "codex x", "codex y", "--format", "json").json
    assert (record["cases"], record["total"]["cost_change"], record["moved"][0]["sample"]) == (2, 2, "a")


def test_a_harbor_job_is_whole_only_once_every_trial_has_a_reward(fill, imported, receipt):
    fill(row(run="r", case="a__1__agent"))
    save("job/result.json", {"n_total_trials": 2, "stats": {}})
    harbor_trial("a__1", "x", {"reward": 1})
    assert "1 of this Harbor job's 2 trials have no result" in imported("job").err

    harbor_trial("a__2", "x", None)
    imported("job")
    assert not receipt()["total"]["score_is_complete"]

    fill(row(run="r", case="a__2__agent"))
    harbor_trial("a__2", "x", {"reward": 0})
    imported("job")
    assert (receipt()["total"]["score"]["mean"], receipt()["total"]["score_is_complete"]) == (0.5, True)
