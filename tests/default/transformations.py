"""The transformations under which a program is compared with its reference.

Each takes a function of `(w, inputs)` and gives another, which returns arrays to compare.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.default.arguments import cut


def _first(results):
    return jax.tree.leaves(results)[0]


def _moments(function):
    """Takes two weighted means of the first result. No terms cancel, so they are accurate."""

    def moments(w, inputs):
        y = _first(function(w, inputs)).astype(w.dtype)
        y = jnp.where(y == -np.inf, 0, y)  # log_softmax gives this for masked entries.
        weights = jnp.abs(cut(inputs.cotangent, y.shape)).astype(w.dtype)
        return jnp.stack([jnp.mean(weights * y * y), jnp.mean(weights * y)])

    return moments


def loss(function):
    return lambda w, inputs: _moments(function)(w, inputs)[0]


def call(function):
    return function


def vjp(function, is_stored=True):
    """The backward pass alone reads the cotangent, which is an argument only if `is_stored`."""

    def pulled_back(w, inputs):
        def first(w, x):
            results = function(w, inputs._replace(x=x))
            return _first(results), results

        y, pull_back, results = jax.vjp(first, w, inputs.x, has_aux=True)
        cotangent = cut(inputs.cotangent, y.shape).astype(y.dtype)
        return results, pull_back(cotangent if is_stored else 2 * cotangent)

    return pulled_back


def jacfwd(function):
    return jax.jacfwd(lambda w, inputs: _first(function(w, inputs)))


def jacrev(function):
    return jax.jacrev(_moments(function))


def hessian(function):
    return jax.hessian(loss(function))


def vmap_of_grad(function):
    """Takes the gradient in the large array too, so that every element is compared."""
    gradient = jax.grad(lambda w, x, inputs: loss(function)(w, inputs._replace(x=x)), (0, 1))
    mapped = jax.vmap(gradient, (0, None, None))
    return lambda w, inputs: mapped(jnp.stack([w, 2 * w]), inputs.x, inputs)


def _reverse(function):
    def differentiated(s):
        results, pull_back = jax.vjp(function, s)
        return jnp.append(results, *pull_back(jnp.ones_like(results)))

    return differentiated


def _forward(function):
    return lambda s: jnp.concatenate(jax.jvp(function, [s], [jnp.ones_like(s)]))


def third_order(function, control_flow=call):
    """Differentiates the loss along a line in `w`, twice in reverse mode and then once forward.

    Each order differentiates every result of the order before, the loss itself included. If JAX
    drops a custom rule on the way, the derivative of the loss can be wrong even where that of the
    gradient is right.
    """

    def derivatives(w, inputs):
        def along_a_line(s):
            return control_flow(loss(function))(w + s * np.float32([0.5, 1, 0.25]), inputs)[None]

        return _forward(_reverse(_reverse(along_a_line)))(jnp.zeros((), w.dtype))

    return derivatives


# Each kind of control flow leaves a scalar function's value as it is, so all share one reference.


def scan(function):
    """The inputs are scanned over, as microbatches are, and the parameters are closed over."""

    def scanned(w, inputs):
        batches = jax.tree.map(lambda x: jnp.stack([x, x]), inputs)
        return lax.scan(lambda _, batch: (None, function(w, batch)), None, batches)[1].mean()

    return scanned


def fori_loop(function):
    """The parameters are carried, and the inputs are closed over."""

    def looped(w, inputs):
        def step(_, carry):
            w, total = carry
            return w * (inputs.offset > 0), total + function(w, inputs) / 2

        return lax.fori_loop(0, 2, step, (w, jnp.zeros((), w.dtype)))[1]

    return looped


def cond(function):
    return lambda w, inputs: lax.cond(inputs.offset > 0, function, lambda w, _: w[0], w, inputs)


def checkpoint(function):
    return jax.checkpoint(function)
