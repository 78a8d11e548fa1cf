"""Loads the real package in its own place, and exposes nothing else of lanemeter's environment."""

import os
import sys
from _frozen_importlib_external import PathFinder  # importlib's, which is slow to import

_site_packages = os.path.normpath(__file__ + "/../../..")
_real = PathFinder.find_spec("lanemeter_client", [_site_packages])
if _real is None or _real.loader is None:
    raise ImportError("lanemeter_client is no longer in " + _site_packages)

# This is importlib.util.module_from_spec by hand: importing it doubles the start-up of Python 3.9.
_this = sys.modules["lanemeter_client"]
vars(_this).update(
    __spec__=_real,
    __loader__=_real.loader,
    __file__=_real.origin,
    __package__=_real.name,
    __path__=_real.submodule_search_locations,
)
_real.loader.exec_module(_this)
