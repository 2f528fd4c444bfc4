"""`python -m bench.convergence [--design]`: count false claims and false failures."""

import argparse

import numpy as np

from bench.convergence.design import DESIGN
from bench.convergence.held_out import HELD_OUT
from bench.convergence.trials import Trial, Verdicts

# In float32 a false failure counts only under this scaled condition number.
_RESOLVED = {"float64": np.inf, "float32": 1e6}


def _row(name: str, verdicts: Verdicts, dtype: str) -> str:
    counted = verdicts.condition <= _RESOLVED[dtype]
    counts = (
        len(counted),
        verdicts.solved.sum(),
        verdicts.false_claims.sum(),
        f"{(verdicts.false_failures & counted).sum()} of {(verdicts.solved & counted).sum()}",
        round(np.median(verdicts.evaluations)),
    )
    return f"| {name} | {dtype} | {' | '.join(map(str, counts))} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.convergence", description=__doc__)
    parser.add_argument("--design", action="store_true", help="not the held-out families")
    parser.add_argument("--count", type=int, default=300, help="problems of each family")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="run the families whose name has this text")
    options = parser.parse_args()
    print("| | | runs | solved | false claims | false failures | median evaluations |")
    print("|" + "---|" * 7)
    found: dict[str, list[Verdicts]] = {dtype: [] for dtype in _RESOLVED}
    for name, family in (DESIGN if options.design else HELD_OUT).items():
        if options.only in name:
            trial = Trial(family, options.count, options.seed)
            for solver in trial.solvers:
                for dtype in found:
                    found[dtype].append(trial.run(solver, dtype))
                    print(_row(f"{name}, `{solver}`", found[dtype][-1], dtype), flush=True)
    for dtype, parts in found.items():
        print(_row("**all**", Verdicts(*map(np.concatenate, zip(*parts, strict=True))), dtype))


if __name__ == "__main__":
    main()
