"""Names an arm after a model and its settings, such as `openai/gpt-5 reasoning_effort=high`.

A name depends only on what the harness's own results record, so `scores import` gives the same.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from lanemeter_client import scope

_DIGEST_CHARACTERS = 8

# Settings that change how a request is delivered, and not what the model is asked.
_DELIVERY = re.compile(
    r"timeout|retries|connections|headers|^(api_(key|base)|base_url|batch|cache|cache_prompt)$"
)
_SECRET_NAME = re.compile(r"key|token|secret|pass|auth|cred|cookie|prompt|message", re.IGNORECASE)
_WORD = re.compile(r"[\w.+/-]{1,40}", re.ASCII)  # such as a model, or a level
_LIKE_A_KEY = re.compile(r"^sk-|[A-Za-z0-9]{16}")


def arguments(given: Mapping[str, Any] | None) -> list[str]:
    """Return `name=value` for each that is set. What may be a prompt or a secret is a digest."""
    return [f"{name}={_shown(name, value)}" for name, value in sorted(_plain(given or {}).items())]


def model_settings(given: Mapping[str, Any] | None) -> list[str]:
    """Like `arguments`, without those such as a timeout, which a retry may change."""
    asked = {name: value for name, value in (given or {}).items() if not _DELIVERY.search(name)}
    return arguments(asked)


def digest(value: Any) -> str:
    text = json.dumps(_plain(value), sort_keys=True)
    return "~" + hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_CHARACTERS]


def users_tag() -> str:
    return scope.current().get("tags", {}).get("arm", "")


def under_users_tag(variant: str, *, is_one_of_several: bool) -> str:
    """Return the arm of a harness's variant. The user's tag `arm`, if there is one, comes first."""
    tagged = users_tag()
    if not tagged:
        return variant
    return f"{tagged} {variant}" if is_one_of_several else tagged


def _shown(name: str, value: Any) -> str:
    if isinstance(value, (int, float)):
        return json.dumps(value)
    is_word = isinstance(value, str) and _WORD.fullmatch(value) and not _LIKE_A_KEY.search(value)
    return value if is_word and not _SECRET_NAME.search(name) else digest(value)


def _plain(value: Any) -> Any:
    """Remove what a results file may or may not keep: empty fields, and the `.0` of a number."""
    if isinstance(value, Mapping):
        return {str(name): _plain(each) for name, each in value.items() if each is not None}
    if isinstance(value, (list, tuple)):
        return [_plain(each) for each in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value
