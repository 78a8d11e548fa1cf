import pytest

TESTS = """
import os, urllib.request, pytest

@pytest.fixture(autouse=True)
def call(request):
    urllib.request.urlopen(f"{os.environ['LANEMETER_URL']}/{request.node.name}", b"{}").read()

@pytest.fixture
def broken():
    raise OSError

@pytest.mark.parametrize("number", range(12))
def test_even(number):
    assert number % 2 == 0

def test_not_set_up(broken): pass

def test_refused():
    try:
        raise OSError("403: Quota exceeded: lanemeter budget 'judge' is spent")
    except OSError as error:
        raise RuntimeError("the judge failed") from error

def test_gives_up(): pytest.skip()

@pytest.mark.skip
def test_marked(): pass

@pytest.mark.xfail
def test_known_to_fail(): assert False
"""


@pytest.mark.parametrize("workers", [0, pytest.param(8, marks=pytest.mark.slow)])
def test_a_test_is_a_case_and_passing_is_its_score(python, proxy, tmp_path, workers):
    (tmp_path / "test_shop.py").write_text(TESTS)
    spread = ["-p", "xdist.plugin", "-n", str(workers)] if workers else []
    done = python(["-m", "pytest", "-q", *spread], status=1, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert "7 failed, 6 passed, 2 skipped, 1 xfailed, 1 error" in done.stdout

    cases = proxy.label("case")
    assert len(cases) == 16
    assert cases == {path: f"test_shop.py::{path[1:]}" for path in cases}
    assert {report["cases"] for report in proxy.reports if "cases" in report} == {17}
    endings = [report for report in proxy.reports if "case" in report]
    assert len(endings) == 17
    assert {each["case"].partition("::")[2]: (each["ended"], each.get("score")) for each in endings} == {
        **{f"test_even[{number}]": ("finished", 1 - number % 2) for number in range(12)},
        "test_not_set_up": ("error", None),
        "test_refused": ("error", None),
        "test_gives_up": ("finished", None),
        "test_marked": ("finished", None),
        "test_known_to_fail": ("finished", 0),
    }


@pytest.mark.parametrize(("reports", "started"), [(4, 2), (100, 3)], ids=["told", "turned away"])
def test_an_early_stop_skips_the_other_tests_and_reports_none_of_them(python, proxy, tmp_path, reports, started):
    tests = """
import pytest

@pytest.fixture(scope="session")
def shop():
    yield
    print("shop closed")

@pytest.mark.parametrize("number", range(5))
def test_order(shop, number):
    print("started")
    if number == 2:
        raise OSError("403: Quota exceeded: lanemeter has stopped this run early")
"""
    (tmp_path / "test_shop.py").write_text(tests)
    proxy.stops_after_reports = reports
    done = python(["-m", "pytest", "-qs", "-rs"], PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", LANEMETER_STOP_EARLY="1")
    assert "2 passed, 3 skipped" in done.stdout and "shop closed" in done.stdout
    assert done.stdout.count("started") == started
    _, order, *endings = proxy.reports
    assert "--random-order" in order["shuffle"]
    assert [each["case"][-3:] for each in endings] == ["[0]", "[1]"]


def test_a_test_with_a_failed_subtest_scores_nothing(python, proxy, tmp_path):
    tests = """
import unittest

class TestOrders(unittest.TestCase):
    def test_each(self):
        for number in (0, 1):
            with self.subTest(number):
                assert number
"""
    (tmp_path / "test_shop.py").write_text(tests)
    python(["-m", "pytest", "-q"], status=1, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert [report["score"] for report in proxy.reports if "score" in report] == [0]


@pytest.mark.parametrize(
    "grade",
    ['subprocess.run([sys.executable, "-m", "pytest"]).returncode', "pytest.main([])"],
    ids=["subprocess", "same process"],
)
def test_a_pytest_that_a_case_runs_is_no_eval_of_its_own(python, proxy, tmp_path, grade):
    (tmp_path / "test_solution.py").write_text("def test_one(): pass\ndef test_two(): assert False")
    script = f"""
        import subprocess, pytest
        with case("a"):
            score({grade} == 0)
    """
    python(script, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert proxy.reports == [{"run": "r", "case": "a", "score": 0}, {"run": "r", "case": "a", "ended": "finished"}]
