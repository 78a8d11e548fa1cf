import pytest

from lanemeter.config.loading import load_config
from lanemeter.errors import UserError

FIRST = '[[hooks]]\nfunction = "my-eval:main.<locals>.one"\ncase = [\n  "task.suite",\n  "task.id",\n]\n\n'


@pytest.fixture
def load(tmp_path):
    def read(text):
        (tmp_path / "lanemeter.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
        return load_config(tmp_path / "lanemeter.toml")

    return read


def test_a_hook_is_read_as_it_is_typed(load):
    first, second = load(
        FIRST + '[[hooks]]\nfunction = " a.b:C.d "\nlane = "Grader"\nscore = \' result["x y"][-1]\''
    ).hooks
    assert first.case == ("task.suite", "task.id")
    assert (second.function, second.lane, second.score) == ("a.b:C.d", "judge", 'result["x y"][-1]')


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ('lane = "agent"', r"line 8, hooks\[2\].function: this key is required"),
        ('function = "a:b"', "line 8, .*expected a lane, case"),
        ('lane = "agent"\nfunction = "a.b"', "line 10, .*expected module:name"),
        ('lane = "agent"\nfunction = "eval.py:grade"', 'line 10, .*"eval:grade" for the script eval.py'),
        ('function = "a:b"\nlane = "jugde"', "line 10, .*unknown lane 'jugde'"),
        ('function = "a:b"\n# its score\nscroe = "result"', "line 11, .*did you mean 'score'"),
        ('function = "a:b"\nscore = "result.get(\'x\')"', "line 10, .*can call and compute nothing"),
        ('function = "a:b"\ncase = [\n"x",\n"x + 1"]', "line 10, .*expected a path"),
        ('function = "a:b"\ncase = "task.__class__"', "line 10, .*starts with __"),
        ('function = "a:b"\nscore = 1', "line 10, .*string"),
        ('function = "a:b"\nlane = "agent"\ntrial = "n"', "line 11, .*trial needs a case"),
        ('function = "a:b"\neach = "result"\ncase = "id"', "line 11, .*must start from item or key"),
    ],
)
def test_a_malformed_hook_names_its_line(load, keys, message):
    with pytest.raises(UserError, match=message):
        load(f"{FIRST}[[hooks]]\n{keys}")
