"""A report's lines and tables as GitHub's Markdown, for a pull request or a job summary.

GitHub looks for mentions, references, emoji and maths after it has parsed the Markdown, so a
backslash does not stop them. It does leave code alone. So every word that is not plainly a word or
a number is set as code, whoever wrote it.
"""

import re
from collections.abc import Iterable

from rich.console import RenderableType
from rich.padding import Padding
from rich.segment import Segments
from rich.table import Table
from rich.text import Text

from lanemeter.text import plural, printable

MAX_BYTES = 60_000  # GitHub takes a comment of up to 65,536 characters
_MAX_ROWS = 40
_MAX_LINE_CHARACTERS = 500

# A word, or a command that a note quotes, with the punctuation around it.
_WORD = re.compile(r"(?=[^ ])(\(*)(?:`(lanemeter [^`]+|run)`|([^ ]*?))([).,:;]*)(?= |$)")
_PLAIN = re.compile(r"[^\W\d_]+(?:'[a-z]+)?|[+-]?\d[\d,.]*[%×MB]?|[-=≥≤]?")
_LIKE_A_LINK = re.compile(r"[0-9a-f]{7}|^www$", re.IGNORECASE)  # to a commit, or a site
_STARTS_A_BLOCK = re.compile(r"(\d+[.)]|[-=])(?= |$)")


def render(parts: Iterable[RenderableType]) -> str:
    """Return what `terminal.show` would print of these parts, as far as it fits."""
    blocks = []
    size = 0
    for block in filter(None, map(_block, parts)):
        size += len(block.encode()) + 2
        if size > MAX_BYTES:
            blocks.append("The rest is too long to show.")
            break
        blocks.append(block)
    return "\n\n".join(blocks)


def _block(part: RenderableType) -> str:
    if isinstance(part, Padding):
        return _block(part.renderable)
    if isinstance(part, Table):
        return _table(part)
    if isinstance(part, Segments):  # lines to paste
        lines = "\n".join(segment.text.strip() for segment in part.segments)
        fence = _fence(lines, shortest=3)
        return f"{fence}\n{lines}\n{fence}"
    line = _inline(str(part))
    if start := _STARTS_A_BLOCK.match(line):
        line = _code(start[0]) + line[start.end() :]
    return _bold(line) if isinstance(part, Text) and "bold" in str(part.style) else line


def _table(table: Table) -> str:
    columns = table.columns
    lines = [
        [_cell(column.header) for column in columns],
        ["--:" if column.justify == "right" else "---" for column in columns],
    ]
    for row, *cells in zip(table.rows[:_MAX_ROWS], *(each.cells for each in columns), strict=False):
        lines.append([_cell(cell, is_bold=row.style == "bold") for cell in cells])
    shown = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    more = table.row_count - _MAX_ROWS
    return f"{shown}\n\nAnd {plural(more, 'more row')}." if more > 0 else shown


def _cell(cell: RenderableType, *, is_bold: bool = False) -> str:
    words = _inline(str(cell)).replace("|", r"\|")
    if str(cell).startswith(" "):  # a part of the row above
        return f"&emsp;{words}"
    return _bold(words) if is_bold else words


def _bold(words: str) -> str:
    return f"**{words}**" if words else ""


def _inline(line: str) -> str:
    line = printable(line).strip(" ")
    if len(line) > _MAX_LINE_CHARACTERS:
        line = f"{line[:_MAX_LINE_CHARACTERS]}…"
    return " ".join(map(_word, _WORD.finditer(line)))


def _word(found: re.Match[str]) -> str:
    before, command, word, after = found.groups()
    is_plain = not command and _PLAIN.fullmatch(word) and not _LIKE_A_LINK.search(word)
    return before + (word if is_plain else _code(command or word)) + after


def _code(text: str) -> str:
    fence = _fence(text, shortest=1)
    space = " " if "`" in text else ""
    return f"{fence}{space}{text}{space}{fence}"


def _fence(text: str, *, shortest: int) -> str:
    """Return more backticks than the text has in a row."""
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])
