"""Lets Ctrl-C stop a call of many steps, or of a loop that does not end.

Python runs its signal handlers only once C has returned, but it writes each signal to a pipe at once. A
thread reads that pipe and asks the executor to stop, and KeyboardInterrupt is then raised as usual."""

import contextlib
import functools
import os
import select
import signal
import threading
from collections.abc import Iterator
from typing import Any

from tegula._library import lib


class _Watcher:
    def __init__(self) -> None:
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._reader, False)
        os.set_blocking(self._writer, False)
        self._lock = threading.Lock()
        self._executors: list[Any] = []  # several, when a callback makes a call of its own
        self._others_pipe = -1  # an event loop's, which must still hear of every signal
        threading.Thread(target=self._watch, name="tegula-interrupt", daemon=True).start()

    def _watch(self) -> None:
        poller = select.poll()
        poller.register(self._reader, select.POLLIN)
        while poller.poll():
            with self._lock:
                self._take_signals()

    def _take_signals(self) -> None:
        with contextlib.suppress(OSError):
            signals = os.read(self._reader, 4096)
            if signal.SIGINT in signals:
                for executor in self._executors:
                    lib.tg_executor_request_stop(executor)
            if self._others_pipe >= 0:
                os.write(self._others_pipe, signals)

    @contextlib.contextmanager
    def stopping(self, executor: Any) -> Iterator[None]:
        previous = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        try:
            if previous != self._writer:
                self._others_pipe = previous
            self._executors.append(executor)
            yield
        finally:
            signal.set_wakeup_fd(previous)
            with self._lock:
                self._executors = [other for other in self._executors if other is not executor]
                self._take_signals()
                lib.tg_executor_cancel_stop(executor)


@functools.cache
def _watcher(_process: int) -> _Watcher:
    return _Watcher()


def interruptible(executor: Any) -> contextlib.AbstractContextManager[None]:
    """The scope of a call on a `tg_executor *`. A program with its own SIGINT handler decides for itself."""
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        return _watcher(os.getpid()).stopping(executor)
    return contextlib.nullcontext()
