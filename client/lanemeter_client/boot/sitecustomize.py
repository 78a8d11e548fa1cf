"""`lanemeter run` puts this folder on PYTHONPATH, so every Python of its command starts here."""

import os
import sys


def _install() -> None:
    try:
        import lanemeter_client

        lanemeter_client.install()
    except Exception as error:  # noqa: BLE001 (such as a Python before 3.9, which must still start)
        sys.stderr.write(
            f"lanemeter: the calls of {sys.executable} will not be tagged: {error!r}\n"
        )


def _run_shadowed_sitecustomize() -> None:
    from _frozen_importlib_external import PathFinder  # importlib's, which is slow to import

    here = os.path.dirname(__file__)  # noqa: PTH120 (pathlib would double the time that all this takes)
    # Earlier folders are skipped, since another copy of the client there would run this one again.
    start = sys.path.index(here) if here in sys.path else 0
    later = [folder for folder in sys.path[start:] if folder != here]
    spec = PathFinder.find_spec("sitecustomize", later)
    if spec is None or spec.loader is None:
        return
    from importlib.util import module_from_spec

    shadowed = module_from_spec(spec)
    sys.modules["sitecustomize"] = shadowed
    spec.loader.exec_module(shadowed)


_install()
_run_shadowed_sitecustomize()
