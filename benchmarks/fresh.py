"""Time whole jobs, each in a new process, so that imports and compilation count.

A script lists its jobs and hands them to `compare`. A job is a function of one size, which imports
what it needs and makes its own inputs. The compile caches on disk are used as they are found, so
run a script twice to see a first use and a later one.
"""

import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

Job = Callable[[int], object]


class Contest(NamedTuple):
    label: str
    ours: Job
    #: The peer or baseline, described by the first line of its docstring.
    peer: Job | None
    sizes: Sequence[int]


def compare(contests: Sequence[Contest]) -> None:
    """Print CPU seconds and peak memory. Words on the command line choose among the labels."""
    words = sys.argv[1:]
    if words[:1] == ["--job"]:
        contest = contests[int(words[1])]
        getattr(contest, words[2])(int(words[3]))
        return
    print("| Call | Size | CPU s | MB | Peer | CPU s | MB | Lead |\n" + "|---" * 8 + "|")
    for number, contest in enumerate(contests):
        if words and not any(word in contest.label for word in words):
            continue
        for size in contest.sizes:
            seconds, memory = _measure(number, "ours", size)
            cells = [contest.label, f"{size:,}", f"{seconds:.1f}", f"{memory:.0f}", "", "", "", ""]
            if contest.peer is not None:
                theirs, their_memory = _measure(number, "peer", size)
                name = (contest.peer.__doc__ or "").splitlines()[0].rstrip(".")
                cells[4:] = name, f"{theirs:.1f}", f"{their_memory:.0f}", f"{theirs / seconds:.1f}"
            print(f"| {' | '.join(cells)} |", flush=True)


def _measure(number: int, side: str, size: int) -> tuple[float, float]:
    command = [sys.executable, sys.argv[0], "--job", str(number), side, str(size)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(command)} failed.")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
