import os

import pytest


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_starting_imports_nothing_slow_and_exposes_nothing_else(python):
    listing = ["-S", "-c", "import sys, sitecustomize; print(*sys.modules)"]
    imported = set(python(listing).stdout.split())
    assert "lanemeter_client.imports" in imported
    assert not imported & {"typing", "re", "json", "threading", "socket", "hashlib", "inspect", "pathlib", "importlib"}
    finding = ["-S", "-c", "import lanemeter_client, pkgutil, sys; print(*(m.name for m in pkgutil.iter_modules()))"]
    assert {"lanemeter", "pytest"}.isdisjoint(python(finding).stdout.split())


@pytest.mark.parametrize("file", ["own/sitecustomize.py", "own/sitecustomize/__init__.py"])
def test_the_commands_own_sitecustomize_runs_once_and_is_the_one_imported(python, tmp_path, file):
    write(tmp_path, {file: "print('own'); THEIRS = 1"})
    path = os.pathsep.join([python.boot, python.boot, str(tmp_path / "own")])
    assert python("import sitecustomize; print(sitecustomize.THEIRS)", PYTHONPATH=path).stdout == "own\n1\n"


def test_a_fault_in_the_commands_own_sitecustomize_is_reported_as_python_would(python, proxy, tmp_path):
    write(tmp_path, {"own/sitecustomize.py": "raise KeyError('theirs')"})
    done = python("with case('c'): call()", PYTHONPATH=os.pathsep.join([python.boot, str(tmp_path / "own")]))
    assert "KeyError: 'theirs'" in done.stderr
    assert proxy.label("case") == {"/call": "c"}


def test_install_can_be_called_late_and_twice(python, proxy):
    script = """
        import urllib.request, concurrent.futures, lanemeter_client
        with case("c"), tags(arm="a"):
            call("/before")
            lanemeter_client.install()
            lanemeter_client.install()
            concurrent.futures.ThreadPoolExecutor().submit(call, "/after").result()
    """
    python(script, PYTHONPATH=python.uninstalled)
    assert proxy.label("tags") == {"/before": None, "/after": "arm=a"}


def test_a_patched_module_keeps_its_own_loader(python):
    script = """
        import http.client
        print(type(http.client.__loader__).__name__, type(http.client.__spec__.loader).__name__)
    """
    assert python(script).stdout.split() == ["SourceFileLoader"] * 2


def test_a_harness_whose_hook_is_gone_is_one_warning_and_runs_on(python, tmp_path):
    write(tmp_path, {"tau2/runner/batch.py": "def run(): return 'ran'", "tau2/utils/llm_utils.py": ""})
    done = python("import tau2.utils.llm_utils, tau2.runner.batch as batch; print(batch.run())", warnings=1)
    assert done.stdout == "ran\n"
    assert "cannot follow this version of tau2" in done.stderr


def test_a_harness_whose_objects_have_changed_keeps_its_results_and_its_errors(python, tmp_path):
    harness = "def run_unit(unit): return 6 // unit\ndef prepare_batch(): pass"
    write(tmp_path, {"tau2/runner/batch.py": harness})
    script = """
        from tau2.runner.batch import run_unit
        print(run_unit(2), run_unit(unit=3))
        for wrong in ([0], []):
            try:
                run_unit(*wrong)
            except Exception as error:
                print(type(error).__name__)
    """
    assert python(script, warnings=1).stdout.split() == ["3", "2", "ZeroDivisionError", "TypeError"]


def test_two_copies_of_the_client_do_not_run_each_other_for_ever(python, tmp_path):
    write(tmp_path, {"own/sitecustomize.py": "print('own')"})
    (tmp_path / "copy").symlink_to(python.boot)
    path = os.pathsep.join([python.boot, str(tmp_path / "copy"), str(tmp_path / "own")])
    done = python("", PYTHONPATH=path)
    assert (done.stdout, done.stderr) == ("own\n", "")


def test_a_finder_that_the_eval_puts_first_stays_first(python):
    script = """
        class Finder:
            def find_spec(self, *_):
                return None
        sys.meta_path.insert(0, Finder())
        import colorsys
        print(type(sys.meta_path.pop(0)).__name__)
    """
    assert python(script).stdout == "Finder\n"
