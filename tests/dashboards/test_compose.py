"""The compose stack, as far as it can be checked with no Docker engine."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from lanemeter.config.loading import load_config
from rig import ROOT, needs_program

# The commands of the docs' first example, which a user types in the order given.
STEPS = re.search(r"```sh\n(.*?)```", (ROOT / "docs/dashboards.md").read_text(), re.DOTALL)[1]
BEFORE_UP, AFTER_UP = re.split(r"^docker compose up.*\n", STEPS, flags=re.MULTILINE)


def compose_config(folder):
    """Resolve a copy of the compose file, so that only the `.env` in `folder` counts."""
    shutil.copy(ROOT / "docker-compose.yml", folder)
    words = [needs_program("docker-compose"), "--profile=demo", "config", "--format=json", "--no-path-resolution"]
    return subprocess.run(words, cwd=folder, env={"PATH": os.environ["PATH"]}, capture_output=True, text=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A folder with the passwords that the docs have a user make."""
    made = tmp_path_factory.mktemp("compose")
    subprocess.run(["sh", "-ec", re.sub(r"pip install.*", "", BEFORE_UP)], cwd=made, check=True)
    return made


@pytest.fixture(scope="module")
def services(folder):
    resolved = compose_config(folder)
    assert resolved.returncode == 0, resolved.stderr
    return json.loads(resolved.stdout)["services"]


def mounts(service):
    return {each["target"]: ROOT / each["source"] for each in service.get("volumes", ()) if each["type"] == "bind"}


def test_compose_pins_images_and_names_paths_that_exist(services):
    stages = re.findall(r"^FROM \S+ AS (\w+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    for service in services.values():
        assert (
            service["build"]["target"] in stages if "build" in service else re.search(r":v?\d+\.\d", service["image"])
        )
        mounted = mounts(service) | {"/examples": ROOT / "examples"}
        texts = [json.dumps([service.get("command"), service.get("environment")])]
        for source in mounts(service).values():
            files = [source] if source.is_file() else list(source.iterdir())
            texts += [re.sub("#.*", "", file.read_text()) for file in files]
        for path in re.findall(r"/(?:etc|examples)/[\w./-]+", " ".join(texts)):
            [target] = [target for target in mounted if Path(path).is_relative_to(target)]
            assert (mounted[target] / Path(path).relative_to(target)).exists()


def test_ports_are_only_on_loopback_and_visitors_only_view(services):
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    assert "ports" not in services["alertmanager"] | services["prometheus"] | services["tempo"]
    assert services["grafana"]["environment"]["GF_AUTH_ANONYMOUS_ORG_ROLE"] == "Viewer"


@pytest.mark.parametrize(("given", "missing"), [("POSTGRES", "GRAFANA"), ("GRAFANA", "POSTGRES")])
def test_no_password_has_a_default(tmp_path, given, missing):
    (tmp_path / ".env").write_text(f"{given}_PASSWORD=made-up\n{missing}_PASSWORD=\n")
    resolved = compose_config(tmp_path)
    assert resolved.returncode != 0
    assert re.search(f"{missing}_PASSWORD.*docs/dashboards.md", resolved.stderr)


def test_prometheus_scrapes_the_proxy_by_a_name_that_it_answers_to(services):
    scraping = yaml.safe_load(mounts(services["prometheus"])["/etc/prometheus/prometheus.yml"].read_text())
    assert scraping["scrape_configs"][0]["static_configs"] == [{"targets": ["lanemeter:4141"]}]
    assert "lanemeter" in load_config(mounts(services["lanemeter"])["/data/lanemeter.toml"]).allowed_hosts


def test_the_dockerfile_copies_what_exists_and_is_not_ignored_and_drops_root():
    text, kept = (ROOT / "Dockerfile").read_text(), (ROOT / ".dockerignore").read_text().split()
    copied = {name for names in re.findall(r"^COPY (?!--from)(.+) \S+$", text, re.MULTILINE) for name in names.split()}
    assert {f"!{name}" for name in copied if (ROOT / name).exists()} == {line for line in kept if line.startswith("!")}
    assert all("\nUSER 10001\n" in stage for stage in text.split("FROM base")[1:])
