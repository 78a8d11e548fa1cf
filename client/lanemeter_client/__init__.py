"""Tags the calls of an eval from inside its own process, and reports how each case ended.

It runs in other people's environments, so it needs Python 3.9 and nothing else. `lanemeter run`
imports it as every Python starts, so everything but `install` is imported on first use.
"""

from lanemeter_client.imports import install

TYPE_CHECKING = False
if TYPE_CHECKING:
    from lanemeter_client.cases import case, lane, score, tags

__all__ = ["case", "install", "lane", "score", "tags"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import lanemeter_client.cases as cases

    return getattr(cases, name)
