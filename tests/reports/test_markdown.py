import re

import pytest
from markdown_it import MarkdownIt

from lanemeter.reports import markdown, terminal
from reports.calls import row, said

NAMES = [
    *("a|b", r"a\|b", "**bold** _x_ ~~y~~", "<img src=x> <!-- &amp;", "[a](//b.test) ![c](d) [^1]", "`a`` ```", "a\\"),
    *("@octocat #12 GH-3 a/b#4 a78e7bf", ":smile: :+1:", "$x$ and $$y$$", "www.b.test http://b.test a@b.test"),
    *("# heading", "1. item", "- item", "> quote", "---", "= x"),
]
PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def lines_of(document):
    """Each paragraph's and cell's text, once it is plain that GitHub has nothing else to act on."""
    tokens = PARSER.parse(document)
    assert {token.tag for token in tokens} <= {"", "p", "table", "thead", "tbody", "tr", "th", "td"}
    assert "html_block" not in {token.type for token in tokens}
    lines = [token.children for token in tokens if token.type == "inline"]
    for part in (part for line in lines for part in line):
        assert part.type in ("text", "code_inline", "strong_open", "strong_close")
        assert part.type != "text" or not re.search(r"[@#$/]|:\S+:|GH-|www|[0-9a-f]{7}", part.content)
    return ["".join(part.content for part in line) for line in lines]


@pytest.mark.parametrize("name", NAMES)
def test_a_name_stays_text_in_a_line_and_in_a_cell(name):
    parts = [name, terminal.text(name, "bold"), terminal.table([name], ["Cost"], [[name, "$1"]], total=[name, "$2"])]
    assert lines_of(markdown.render(parts)) == [name, name, name, "Cost", name, "$1", name, "$2"]


def test_a_comparison_has_its_verdict_first_and_the_terminals_words_and_status(cli, fill):
    for run, usd, score in (("@main", "0.1", 1), ("#7", "0.2", 0)):
        fill(*(each for name in NAMES for each in (row(usd=usd, run=run, case=name), said(run, name, score=score))))
    words = ("compare", "@main", "#7", "--fail-score-below", "0")
    result = cli(*words, "--format", "markdown")
    lines = lines_of(result.out)
    assert (result.code, lines[0]) == (1, "Fails: #7 scores 0, which is below 1.")
    in_terminal = cli(*words).words
    assert "$3.40" in lines and all(line.strip() in in_terminal for line in lines)


def test_a_report_of_any_size_fits_in_a_comment():
    table = terminal.table(["Arm"], [], [["é|" * 1000]] * 100)
    assert lines_of(markdown.render([terminal.table(["Arm"], [], [["a"]] * 100)]))[-1] == "And 60 more rows."
    document = markdown.render(["Passes.", *[table] * 5])
    assert len(document.encode()) < 65_536
    assert document.startswith("Passes.") and document.endswith("The rest is too long to show.")
