"""Requests to stop, which wait until the progress has been saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from maskedrl.errors import Stopped


class Halt:
    """`reason` is the exception to raise after saving: a signal's, or another rank's."""

    def __init__(self) -> None:
        self.reason: BaseException | None = None
        self._at_once = False

    def request(self, reason: BaseException | None) -> None:
        self.reason = self.reason or reason

    def check(self) -> None:
        if self.reason is not None:
            raise self.reason

    @contextmanager
    def on_signals(self) -> Iterator[None]:
        """Turn Ctrl-C and SIGTERM into requests. Python lets only the main thread do so."""
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    stack.callback(signal.signal, number, signal.signal(number, self._signalled))
            yield

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """For long work that follows a save, where a signal need not wait."""
        self._at_once = True
        try:
            self.check()
            yield
        finally:
            self._at_once = False

    def _signalled(self, number: int, frame: object) -> None:
        self.request(Stopped(number))
        if self._at_once:
            self._at_once = False
            self.check()
