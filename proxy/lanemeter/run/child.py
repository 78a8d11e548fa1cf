"""The command that `lanemeter run` starts.

It stays in our process group, so it keeps the terminal, and job control treats us both as one.
"""

import asyncio
import logging
import os
import signal
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from lanemeter.server.process import run_until_first
from lanemeter.text import printable

_NOT_FOUND_STATUS = 127
_NOT_EXECUTABLE_STATUS = 126
_SIGNALLED_STATUS = 128
_FROM_THE_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_FOR_THE_COMMANDS_OWN_USE = (signal.SIGUSR1, signal.SIGUSR2)

log = logging.getLogger(__name__)


def shows_a_signal(status: int) -> bool:
    """Return whether a status is a shell's for a signal. 255, from `exit(-1)`, is not."""
    return status - _SIGNALLED_STATUS in signal.valid_signals()


def _in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:  # noqa: PTH123
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


class Child:
    """Runs the command, and passes it the signals that we are sent."""

    def __init__(self) -> None:
        self.hurried = asyncio.Event()  # set when a signal comes after the command had ended
        self.was_asked_to_stop = False  # then even a status of 0 may leave its work half done
        self._process: subprocess.Popen[bytes] | None = None

    @contextmanager
    def taking_signals(self, on_stop: Callable[[], None]) -> Iterator[None]:
        """Pass signals on and survive them, since the command may make calls as it winds down."""
        loop = asyncio.get_running_loop()
        taken = [*_FROM_THE_KEYBOARD, signal.SIGTERM, *_FOR_THE_COMMANDS_OWN_USE]
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        if not under_nohup:  # under nohup, the command must inherit the ignored signal
            taken.append(signal.SIGHUP)
        for number in taken:
            loop.add_signal_handler(number, self._pass_on, number, on_stop)
        try:
            yield
        finally:
            for number in taken:
                loop.remove_signal_handler(number)

    async def run(
        self, command: Sequence[str], environment: Mapping[str, str], *, stop: asyncio.Event
    ) -> int:
        """Return the exit status as a shell would. If `stop` is set, end the command."""
        try:
            # The command inherits descriptors, as `<(...)` needs. Ours are close-on-exec.
            self._process = subprocess.Popen(command, env=environment, close_fds=False)  # noqa: ASYNC220
        except FileNotFoundError:
            log.error("cannot run %s: command not found", printable(command[0]))
            return _NOT_FOUND_STATUS
        except OSError as error:
            log.error("cannot run %s: %s", printable(command[0]), error.strerror)
            return _NOT_EXECUTABLE_STATUS
        ended = asyncio.ensure_future(asyncio.to_thread(self._process.wait))
        await run_until_first(asyncio.wait([ended]), stop.wait())
        self._process.terminate()  # this does nothing if it has already ended
        status = await ended
        if status >= 0:
            return status
        log.error("a signal ended the command: %s", signal.strsignal(-status))
        return _SIGNALLED_STATUS - status

    def _pass_on(self, number: int, on_stop: Callable[[], None]) -> None:
        if number not in _FOR_THE_COMMANDS_OWN_USE:
            on_stop()
        if self._process is None or self._process.returncode is not None:
            self.hurried.set()
            return
        self.was_asked_to_stop |= number not in _FOR_THE_COMMANDS_OWN_USE
        # The terminal signals the command too, and many harnesses skip saving on a second Ctrl-C.
        if number in _FROM_THE_KEYBOARD and _in_foreground():
            return
        self._process.send_signal(number)
