"""`python -m bench gpu`: the card's limits, then each job on generated data.

With `--scale 0.001` it runs on a CPU too.
"""

import jax
import jax.numpy as jnp

from bench import optimize
from bench.gpu import logistic, modes
from bench.timing import Case, Contender


def limits_case(scale: float) -> Case:
    """Time a known number of bytes, and of operations without TF32."""
    side = max(int(8192 * scale**0.5), 64)
    square = jax.random.normal(jax.random.key(0), (side, side))
    long = jnp.tile(square, (16, 1))
    copy = jax.jit(jnp.negative)
    product = jax.jit(lambda a: jnp.matmul(a, a, precision="highest"))
    contenders = [
        Contender(
            f"a copy that reads and writes {2 * long.nbytes / 1e9:.3g} GB", lambda: copy(long)
        ),
        Contender(f"a float32 product of {2 * side**3 / 1e12:.3g} TFLOP", lambda: product(square)),
    ]
    return Case("The card's limits", "", contenders)


CASES = {"limits": limits_case, **optimize.GPU_CASES, **logistic.CASES, **modes.CASES}
