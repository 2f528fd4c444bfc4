"""Refuse work that cannot fit in memory, before it starts."""

import pathlib

from jaxgrad.runtime import backend

# Less than this is taken to fit, so that a small call asks the system nothing.
_ALWAYS_FITS = 64 << 20
# A container's limit, which the system's own figures leave out.
_CONTAINER_LIMIT = pathlib.Path("/sys/fs/cgroup/memory.max")


def check_fits(nbytes: float, work: str, cure: str, *, on_host: bool = False) -> None:
    """Refuse `work` unless the device, or else the host, has `nbytes` free."""
    if nbytes <= _ALWAYS_FITS:
        return
    free = free_on_host() if on_host or backend.on_cpu() else backend.free_on_device()
    if free is not None and nbytes > free:
        raise ValueError(
            f"{work} would take {nbytes / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is "
            f"free. {cure}"
        )


def free_on_host() -> int:
    """Return how many more bytes this process can have."""
    import psutil

    free = psutil.virtual_memory().available + psutil.swap_memory().free
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    return free if limit == "max" else min(free, int(limit))
