"""JAX's own barriers wait only for the thread that calls them."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest

import eqtools


@pytest.mark.parametrize("wait", [eqtools.Logger.close, eqtools.Logger.flush])
def test_the_steps_of_another_thread_are_waited_for(wait):
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 20, lambda _, x: jnp.tanh(x @ x), x)[0])
    with eqtools.Logger(memory := eqtools.sinks.Memory()) as logger:
        tx = eqtools.transforms.stream(eqtools.transforms.tap("grad"), logger)

        def train():
            x, update = jnp.ones((400, 400)), jax.jit(tx.update)
            state = tx.init(x[0])
            for _ in range(8):
                state = update(slow(x), state)[1]
            return state

        with ThreadPoolExecutor() as pool:
            state = pool.submit(train).result()
        wait(logger)
        assert [row["step"] for row in memory.rows] == list(range(8))
    assert state.calls == 8
