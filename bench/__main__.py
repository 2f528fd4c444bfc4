"""`python -m bench [job [case ...]]`: print one table for each case."""

import argparse
import importlib
import os
import subprocess
import sys

# PyTorch shares the card with JAX, and so do the processes that time first calls.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax

from bench.timing import clock, race
from jaxgrad.runtime import backend

# Each job is a module whose CASES maps a name to a function from a size factor to a `Case`.
_CPU_JOBS = [
    "optimize",
    "constrained",
    "large_systems",
    "landscapes",
    "training",
    "logistic",
    "modes",
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("job", nargs="?", choices=[*_CPU_JOBS, "gpu"])
    parser.add_argument("cases", nargs="*", help="names from the job's CASES (default: all)")
    parser.add_argument("--scale", type=float, default=1.0, help="multiply every size by this")
    parser.add_argument("--warm", action="store_true", help="start no process for first calls")
    parser.add_argument("--first-call", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()

    if not options.first_call:
        print(f"JAX {jax.__version__}, {jax.devices()[0].device_kind}, {backend.cores()} cores")
    for job in [options.job] if options.job else _CPU_JOBS:
        cases = importlib.import_module(f"bench.{job}").CASES
        if unknown := set(options.cases) - set(cases):
            parser.error(f"{job} has no case {unknown.pop()!r}; choose from {', '.join(cases)}")
        for name in options.cases or cases:
            if options.first_call:
                print(clock(next(iter(cases[name](options.scale).contenders)).run)[0])
                continue
            first = None if options.warm or job == "gpu" else first_call(job, name, options.scale)
            race(cases[name](options.scale), first)


def first_call(job: str, name: str, scale: float) -> float:
    """Return the seconds of jaxgrad's first call in a new process, compilation included."""
    command = [sys.executable, "-m", "bench", job, name, f"--scale={scale}", "--first-call"]
    return float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()[-1])


if __name__ == "__main__":
    main()
