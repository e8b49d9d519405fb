"""The accelerator's form of a kernel is traced only when a program is lowered for one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from eqtools._kernels._forms import Form, in_form
from eqtools._kernels._later import later

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.mark.parametrize("platform", ["cpu", "tpu", "cuda"])
def test_each_platform_gets_its_form_and_a_cpu_traces_no_other(platform):
    traced = []

    def program(form, x):
        traced.append(form)
        return {"y": jnp.sin(x) if form is Form.ACCELERATOR else jnp.cos(x)}

    step = jax.jit(lambda x: in_form(Form.CPU, program, x))
    text = step.trace(X).lower(lowering_platforms=(platform,)).as_text()
    on_cpu = platform == "cpu"
    assert (".cosine" in text, ".sine" in text) == (on_cpu, not on_cpu)
    assert (Form.ACCELERATOR in traced) == (not on_cpu)


@pytest.mark.parametrize(
    "transform",
    [lambda f: f, jax.jit, lambda f: jax.vmap(f, (1, None)), jax.jacrev, jax.hessian],
)
def test_a_function_that_is_traced_later_transforms_like_itself(transform):
    def function(x, n):
        return jnp.sum(jnp.sin(x) * n.astype(float))

    def deferred(x, n):
        return later(function, jax.typeof(np.float32(0)), x, n)

    n = jnp.int32(3)
    np.testing.assert_allclose(transform(deferred)(X, n), transform(function)(X, n), rtol=1e-6)
