"""Small rules for text that people read, shared by reports, the page and `lanemeter run`."""

import re
from collections.abc import Sequence

# Control characters drive a terminal, and direction marks reorder the figures beside them.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_NUMBER = re.compile(r"0*([0-9]+)")


def printable(text: str) -> str:
    """Return the text with control characters escaped, so that it is safe to print."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def natural_order(name: str) -> str:
    """Return a sort key that puts case-2 before case-10. Text sorts far faster than a tuple."""
    with_lengths = _NUMBER.sub(lambda number: f"{len(number[1]):04}{number[1]}", name)
    return f"{with_lengths}\x01{name}"  # the name itself decides between 7 and 007


def plural(count: int, noun: str) -> str:
    if count == 1:
        return f"1 {noun}"
    ending = "es" if noun.endswith("ch") else "s"
    return f"{count:,} {noun}{ending}"


def some_of(names: Sequence[str], limit: int = 3) -> str:
    """Return a list such as "a, b, c and 4 more"."""
    listed = ", ".join(names[:limit])
    if len(names) > limit:
        return f"{listed} and {len(names) - limit:,} more"
    return listed
