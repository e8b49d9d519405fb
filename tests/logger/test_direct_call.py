"""On one CPU device a step calls Python from XLA's own thread, while the loop runs ahead."""

import gc
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqtools
from eqtools._logger import _ffi
from eqtools._logger._callback import send

PRELUDE = """
import jax, jax.numpy as jnp, numpy as np, optax, eqtools
logger = eqtools.Logger(memory := eqtools.sinks.Memory())
tx = eqtools.watch(optax.sgd(0.1), logger, probes=eqtools.probes.Norms())
slow = lambda x: jax.lax.fori_loop(0, 5, lambda _, x: jnp.tanh(x @ x), x)
step = jax.jit(lambda x, state: tx.update(slow(x), state, x))
x = jnp.ones((300, 300))
state = tx.init(x)
"""


def run(script):
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done


def sending(receive):
    """A program that is too large for XLA to run on the caller's thread."""

    def program(x):
        return send((x @ x)[0].astype(jnp.int32), jnp.array([7, 8]), jnp.array(True), receive)

    return jax.jit(program)


def test_the_loop_does_not_wait_for_the_call():
    dispatched, seen = threading.Event(), []
    program = sending(lambda words: seen.append((dispatched.wait(20), words.tolist())))
    result = program(jnp.ones((64, 64)))
    dispatched.set()
    result.block_until_ready()
    assert seen == [(True, [7, 8] + [64] * 64)]


def test_an_exception_in_the_call_fails_the_step_and_is_named():
    program = sending(lambda _: 1 / 0)
    with pytest.raises(jax.errors.JaxRuntimeError, match="ZeroDivisionError"):
        program(jnp.ones((64, 64))).block_until_ready()


def test_a_program_that_is_dropped_as_it_runs_still_delivers():
    gate = threading.Event()
    held = sending(lambda _: gate.wait(20))
    with eqtools.Logger(memory := eqtools.sinks.Memory()) as logger:
        tx = eqtools.transforms.stream(eqtools.transforms.tap("grad"), logger)
        state, x = tx.init(jnp.ones(64)), jnp.ones((64, 64))
        step = jax.jit(lambda words, state: tx.update(words.astype(float), state))
        jax.block_until_ready(step(x[0].astype(int), state))
        step(held(x), step(x[0].astype(int), state)[1])
        del step
        jax.clear_caches()
        gc.collect()
        gate.set()
    assert (memory.rows[-1]["step"], memory.rows[-1]["grad/norm"]) == (1, 512)


def test_rows_come_by_a_callback_if_xla_refuses_the_handler(monkeypatch):
    monkeypatch.setattr(_ffi, "_TARGET", "eqtools_from_the_future")
    monkeypatch.setattr(_ffi, "_VERSION", (99, 0))
    monkeypatch.setattr(_ffi, "_handler", _ffi._handler.__wrapped__)
    seen = []
    program, x = sending(seen.append), jnp.ones((64, 64))
    assert "python_cpu_callback" in program.lower(x).as_text()
    program(x).block_until_ready()
    np.testing.assert_array_equal(seen, [[7, 8] + [64] * 64])


@pytest.mark.slow
def test_reading_an_array_of_a_step_in_flight_does_not_hang_and_nor_does_exit():
    script = """
import pickle
for read in (lambda x: x.unsafe_buffer_pointer(), memoryview, np.from_dlpack, pickle.dumps, repr):
    for _ in range(4):
        x, state = step(x, state)
    read(x)
logger.close()
print(len(memory.rows))
for _ in range(20):
    x, state = step(x, state)
"""
    done = run(PRELUDE + script)
    assert done.stdout == "20\n"
    assert "rows came after the logger closed" in done.stderr


@pytest.mark.slow
def test_ctrl_c_in_a_program_on_the_main_thread_is_an_exception():
    script = """
import signal
jax.config.update("jax_cpu_enable_async_dispatch", False)
signal.signal(signal.SIGALRM, signal.default_int_handler)
"""
    loop = """
step(x, state)
caught = []
for _ in range(20):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.002)
        while True:
            jax.block_until_ready(step(x, state))
    except BaseException as error:
        caught.append(f"{error!r}")
print(sum("KeyboardInterrupt" in text for text in caught))
"""
    assert run("import jax" + script + PRELUDE + loop).stdout == "20\n"


@pytest.mark.slow
@pytest.mark.parametrize("callback", [True, False])
def test_a_second_launch_takes_its_steps_from_the_compilation_cache(tmp_path, callback):
    script = f"""
import jax, numpy as np, optax, eqtools
jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
for size in (1, 2):
    x = np.full(4, size, np.float32)
    with eqtools.Logger(memory := eqtools.sinks.Memory()) as logger:
        tx = eqtools.watch(optax.adam(0.1), logger, callback={callback})
        state = tx.init(x)
        events.clear()
        state = jax.jit(tx.update)(x, state, x)[1]
        hit = any(event.endswith("cache_hits") for event in events)
        logger.flush(state)
    print(hit, [row["norm/grad"] for row in memory.rows])
"""
    first, second = (run(script).stdout.splitlines() for _ in range(2))
    assert first[0] == "False [2.0]"
    assert second == ["True [2.0]", "True [4.0]"]
