"""Refuse a request that cannot fit in memory, before anything is allocated."""

import psutil


def require_memory(numbers: float, what: str, advice: str) -> None:
    """Raise ``MemoryError`` if ``numbers`` floats of 8 bytes exceed the machine's memory."""
    needed, present = 8 * float(numbers), psutil.virtual_memory().total
    if needed > present:
        raise MemoryError(
            f"{what} would take about {needed / 1e9:,.0f} GB, and this machine has "
            f"{present / 1e9:,.0f} GB. {advice}"
        )
