"""Refuse work that cannot fit in memory, before it starts."""

from pathlib import Path

from jaxgrad.runtime import backend

# Less than this is taken to fit, so that a small call asks the system nothing.
_ALWAYS_FITS = 64 << 20
# A container's limit under either version of cgroups, which the system's own figures leave out.
_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def check_fits(nbytes: float, work: str, cure: str) -> None:
    """Refuse `work` unless the device has `nbytes` free."""
    if nbytes <= _ALWAYS_FITS:
        return
    free = free_on_host() if backend.on_cpu() else backend.free_on_device()
    if free is not None and nbytes > free:
        raise ValueError(
            f"{work} would take {nbytes / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is "
            f"free. {cure}"
        )


def free_on_host() -> int:
    """Return how many more bytes this process can have."""
    import psutil

    free = psutil.virtual_memory().available + psutil.swap_memory().free
    limits = [path.read_text().strip() for path in map(Path, _CONTAINER_LIMITS) if path.exists()]
    # The pages of mapped files are shared, and give way.
    held = psutil.Process().memory_info()
    return min([free, *(int(each) - held.rss + held.shared for each in limits if each.isdigit())])
