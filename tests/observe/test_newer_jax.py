"""Constructs that JAX has behind flags, and those that `observe` has never heard of."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from pytest import approx

import eqtools
from eqtools.probes import Activations
from eqtools.transforms import instrument
from tests.observe.by_hand import normal

X, PARAMS = normal(0, 16, 8, scale=1.0), {"w": normal(1, 8, 8)}


def layer(x, w):
    return eqtools.mark("hidden", jnp.tanh(x @ w))


def assert_measured(wrap):
    def loss(params):
        return wrap(X, params["w"]).sum()

    @jax.jit
    def run(params):
        _, grads, seen = eqtools.observe(loss)(params)
        tx = instrument(eqtools.transforms.tap("in"), Activations(marks=("hidden",)))
        return grads, tx.update(grads, tx.init(params), activations=seen)[1]

    grads, state = run(PARAMS)
    row, product = eqtools.read_metrics(state), np.float64(X) @ np.float64(PARAMS["w"])
    assert row["act/rms/w"] == approx(np.sqrt(np.mean(product**2)), rel=1e-5)
    assert row["act/max/hidden"] == approx(np.abs(np.tanh(product)).max(), rel=1e-5)
    np.testing.assert_allclose(grads["w"], np.float64(X).T @ np.cosh(product) ** -2, atol=1e-4)


@pytest.mark.skipif(not hasattr(jax.config, "jax_remat3"), reason="This JAX has no such flag.")
def test_checkpoints_and_marks_under_remat3():
    before = jax.config.jax_remat3
    jax.config.update("jax_remat3", True)
    try:
        assert_measured(lambda x, w: jax.checkpoint(lambda *xs: layer(*xs))(x, w))
    finally:
        jax.config.update("jax_remat3", before)


def test_a_call_by_eval_jaxpr():
    eval_jaxpr_p = pytest.importorskip("jax._src.lax.eval_jaxpr").eval_jaxpr_p
    name = "jaxpr" if jax.__version_info__ < (0, 11) else "call_jaxpr"
    assert_measured(lambda *xs: eval_jaxpr_p.bind(*xs, **{name: jax.make_jaxpr(layer)(*xs)})[0])


def test_an_unknown_construct_with_a_weight_in_it_is_named():
    unknown = Primitive("call_of_the_future")
    unknown.def_abstract_eval(lambda *_, body: body.out_avals[0])

    def loss(params):
        return unknown.bind(X, params["w"], body=jax.make_jaxpr(layer)(X, params["w"])).sum()

    with pytest.warns(RuntimeWarning, match="'call_of_the_future'.* from 'w'"):
        coverage = eqtools.observe(loss).coverage(PARAMS)
    assert coverage.unopened == {"call_of_the_future": 1}
    assert coverage.missed == {"w": "goes into call_of_the_future"}
