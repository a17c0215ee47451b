"""Running a command so that nothing that it starts is left behind."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

STDOUT, STDERR = "stdout.txt", "stderr.txt"

#: How often a waiting thread looks up, in seconds.
TICK = 0.1

_POSIX = os.name == "posix"

# A process that is killed cannot end its programs, so another does, when their pipe closes.
_GUARDIAN = """
import os, sys
if os.fork():
    os._exit(0)
groups = set()
for line in sys.stdin:
    groups ^= {int(line)}
for group in groups:
    try:
        os.killpg(group, 9)
    except OSError:
        pass
"""

_interrupts = 0


def interrupt() -> None:
    """Pass Ctrl-C on to the threads that wait for runs, as Python gives it to the main one only."""
    global _interrupts
    _interrupts += 1


def listen() -> Callable[[], None]:
    """A function that raises KeyboardInterrupt if `interrupt` has been called since now."""
    before = _interrupts

    def check() -> None:
        if _interrupts != before:
            raise KeyboardInterrupt

    return check


def run_command(
    command: Sequence[str], folder: Path, env: Mapping[str, str], timeout: float | None
) -> int | None:
    """The exit status of a command, or None if it ran out of time. Its output goes to files."""
    check, ended = listen(), threading.Event()
    _guardian.start()
    with (folder / STDOUT).open("wb") as stdout, (folder / STDERR).open("wb") as stderr:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env={**os.environ, "PWD": str(folder), **env},
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
    deadline = time.monotonic() + (timeout or float("inf"))

    def wait() -> None:  # Popen's own wait with a time limit polls, and returns up to 50 ms late
        process.wait()
        ended.set()

    try:
        _guardian.toggle(process.pid)
        threading.Thread(target=wait, daemon=True).start()
        while not ended.wait(min(TICK, deadline - time.monotonic())):
            check()
            if time.monotonic() >= deadline:
                return None
        return process.returncode
    finally:
        if process.returncode is None:
            kill_tree(process.pid)
        if _POSIX:  # and those whose parent has gone
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        _guardian.toggle(process.pid)


def kill_tree(pid: int) -> None:
    """Kill a process and its descendants, whichever groups they have moved to."""
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        descendants = root.children(recursive=True)
        for process in [*descendants, root] if pid == os.getpid() else [root, *descendants]:
            with suppress(psutil.Error):
                process.kill()


class _Guardian:
    """Kills the process groups that are still open when this process ends."""

    def __init__(self) -> None:
        self._pipe: int | None = None
        self._lock = threading.Lock()

    def start(self) -> None:
        with self._lock:
            if self._pipe is None and _POSIX:
                source, self._pipe = os.pipe()
                command, quiet = [sys.executable, "-I", "-S", "-c", _GUARDIAN], subprocess.DEVNULL
                subprocess.run(
                    command, stdin=source, stdout=quiet, stderr=quiet, start_new_session=True
                )
                os.close(source)

    def toggle(self, group: int) -> None:
        """Open a group, or close one that is open."""
        if self._pipe is not None:
            with suppress(BrokenPipeError):
                os.write(self._pipe, b"%d\n" % group)

    def leave_to_parent(self) -> None:
        if self._pipe is not None:
            os.close(self._pipe)
        self._pipe, self._lock = None, threading.Lock()


_guardian = _Guardian()
if _POSIX:
    os.register_at_fork(after_in_child=_guardian.leave_to_parent)
