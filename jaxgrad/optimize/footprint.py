"""Work out the memory that a run needs, and refuse one that cannot fit.

Each need is counted in numbers, for n parameters, m residuals and s steps. The factors are the
copies that are alive at once, as measured on a CPU. What the user's function needs of its own is
known only to the compiler, and `programs.py` checks that.
"""

from jaxgrad.optimize.problem import Problem, Schedule
from jaxgrad.runtime import backend, memory

# Vectors of n: the point, its stop rule and a method's memory, before and after a call.
_VECTORS = {"lbfgs": 90, "matrix-free": 90}
_USUAL_VECTORS = 45
# Vectors of m in a matrix-free run: the probes' images, and the solver's own.
_RESIDUALS = 16
# The Jacobian, and the copies that its QR factorisation makes.
_JACOBIANS = 3
# Matrices of n × n: the triangles of two points, and the damped system of twice their size.
_TRIANGLES = 10
# The Hessian or the triangle, its factors, and their inverse.
_COVARIANCES = 6


def check_memory(problem: Problem, schedule: Schedule, runs: int, traced: bool) -> None:
    """Refuse so many `runs` of the problem unless they fit, naming their largest need."""
    objective, plan = problem.objective, problem.plan
    n, m = objective.layout.size, objective.count_residuals
    # A large batch is solved a chunk at a time, but every run's state is kept.
    at_once = min(runs, backend.tuning().vmap_chunk or runs)
    vectors = _VECTORS.get("matrix-free" if plan.is_matrix_free else plan.method, _USUAL_VECTORS)
    needs = [(runs * vectors * n, f"x0 has {n:,} entries, whose run", "Fit fewer parameters.")]
    if plan.is_matrix_free:
        work = f"There are {m:,} residuals, whose run"
        needs.append((runs * _RESIDUALS * m, work, "Pass method='lbfgs', which keeps none."))
    if (plan.method == "lm" and not plan.is_matrix_free) or (plan.covariance and objective.squares):
        cure = "Pass method='lbfgs', which needs none."
        needs.append(
            (
                at_once * _JACOBIANS * m * n + runs * _TRIANGLES * n * n,
                f"x0 has {n:,} entries and there are {m:,} residuals, whose dense Jacobian",
                "Leave covariance out." if plan.covariance else cure,
            )
        )
    if plan.covariance:
        work = f"x0 has {n:,} entries, whose covariance"
        needs.append((runs * _COVARIANCES * n * n, work, "Leave covariance out."))
    if schedule.trace and isinstance(steps := schedule.max_steps, int):
        # Any other run may well stop after a few steps, and keeps only those.
        runs_all = traced or schedule.is_planned or problem.tolerances.run_every_step
        needs.append(
            (
                runs_all * runs * 2 * steps * (1 if schedule.trace == "value" else 2 * n + 1),
                f"trace would keep {steps:,} steps of {n:,} entries, which",
                "Pass trace='value', or take fewer steps.",
            )
        )
    _, work, cure = max(needs)
    if runs > 1:
        work, cure = f"{work}, for {runs:,} starts,", f"{cure} Or take fewer starts at a time."
    memory.check_fits(sum(need for need, *_ in needs) * objective.layout.dtype.itemsize, work, cure)
