"""Refuse a request that cannot fit in memory, before anything is allocated."""

from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil


def require_memory(numbers: float, what: str, advice: str) -> None:
    """Raise ``MemoryError`` if ``numbers`` floats of 8 bytes exceed the machine's memory."""
    if (needed := 8 * float(numbers)) > _present():
        raise MemoryError(
            f"{what} would take about {needed / 1e9:,.0f} GB, and this machine has "
            f"{_present() / 1e9:,.0f} GB. {advice}"
        )


@cache
def _present() -> int:
    """The machine's memory in bytes, or the container's if that is less."""
    total = int(psutil.virtual_memory().total)
    with suppress(OSError, ValueError):  # no container, or no limit
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total
