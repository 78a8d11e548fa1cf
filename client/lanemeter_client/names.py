"""Turns a harness's names for cases and arms into ones that a header and the ledger can hold.

A case's id is its sample's name, and then `#2` for the second trial. The first trial needs no
ending, so that runs with any number of trials match.
"""

from __future__ import annotations

MAX_NAME_CHARACTERS = 256  # not counting a trial

_DIGEST_CHARACTERS = 12
_MAX_TRIAL_DIGITS = 6


def _is_unprintable(character: str) -> bool:
    return character < " " or character == "\x7f" or "\ud800" <= character <= "\udfff"


def case_name(given: object) -> str:
    """Return the name if it is usable, or else its printable start and a digest of all of it."""
    text = str(given)
    printable = text
    if not text.isprintable():
        printable = "".join(" " if _is_unprintable(character) else character for character in text)
    printable = printable.strip()
    if printable == text and 0 < len(sample_and_trial(text)[0]) <= MAX_NAME_CHARACTERS:
        return text

    import hashlib  # slow to import, and seldom needed

    digest = hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:_DIGEST_CHARACTERS]
    start = printable[: MAX_NAME_CHARACTERS - _DIGEST_CHARACTERS - 1]
    return f"{start}~{digest}"


def arm_name(given: object) -> str:
    """Return the name as the tag `arm` would carry it. A blank one is no arm."""
    text = "" if given is None else str(given).replace(",", ";")
    return case_name(text) if text.strip() else ""


def sample_and_trial(case: str) -> tuple[str, int]:
    sample, _, digits = case.rpartition("#")
    is_number = digits.isascii() and digits.isdigit() and len(digits) <= _MAX_TRIAL_DIGITS
    if sample and is_number and digits == str(int(digits)):
        return sample, int(digits)
    return case, 1


def trial_name(sample: object, trial: object) -> str:
    """Return the id of one trial of a sample. A sample whose own name ends in `#7` keeps that."""
    name = case_name(sample)
    if str(trial) == "1" and sample_and_trial(name)[0] == name:
        return name
    return case_name(f"{name}#{trial}")
