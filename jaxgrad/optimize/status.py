"""How a run ended."""

import enum


class Status(enum.IntEnum):
    """Why a run stopped. Only `CONVERGED` is a success."""

    # The numbers are stored in pickled results, so they never change.
    CONVERGED = 0
    MAX_STEPS = 1
    DIVERGED = 2
    NOT_FINITE = 3
    STALLED = 4
    NO_ROOT = 5
    FLAT = 6
    STOPPED = 7
    INFEASIBLE = 8


# A run that nothing has stopped goes on until its steps are used up, and can then be given more.
RUNNING = Status.MAX_STEPS
# A stop rule pauses a run with this, to have a candidate for convergence tested. No result has it.
CANDIDATE = -1
