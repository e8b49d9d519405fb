"""Each step once and in order, however rows are delivered."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqtools
from eqtools.probes import Curvature, Norms
from eqtools.sinks import Memory
from eqtools.transforms import instrument, log_optax, stream, tap
from tests.transforms.training import steps_of

X = np.ones(1, np.float32)
MODES = [(1, True), (4, True), (16, False)]


class Run:
    """A stream whose one reading, `g/norm`, is the number that a step is fed."""

    def __init__(self, logger, buffer=1, callback=True, **options):
        self.tx = stream(tap("g"), logger, buffer=buffer, callback=callback, **options)
        self.step = jax.jit(lambda state, g: self.tx.update(g * X, state)[1])

    def feed(self, values, state=None):
        return functools.reduce(self.step, np.float32(values), state or self.tx.init(X))


def series(sink, key="g/norm"):
    return [(row["step"], row[key]) for row in sink.rows if key in row]


@pytest.mark.parametrize("mode", MODES)
def test_flushing_at_any_time_and_twice_repeats_nothing(mode):
    with eqtools.Logger(sink := Memory()) as logger:
        run, state, done = Run(logger, *mode), None, 0
        for count in (0, 3, 2, 16, 1, 0, 7):
            state, done = run.feed(range(done, done + count), state), done + count
            logger.flush(state, wait=True)
            assert series(sink) == [(t, t) for t in range(done)]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("again", [[10], [10, 11, 12], [10, 11, 12, 13, 14, 15]])
def test_rows_after_a_rollback_are_logged(mode, again):
    with eqtools.Logger(sink := Memory()) as logger:
        run = Run(logger, *mode)
        saved = run.feed([0, 1, 2, 3])
        logger.flush(run.feed([4, 5, 6], saved))
        logger.flush(run.feed(again, saved))
    assert series(sink) == [(t, t) for t in range(7)] + list(enumerate(again, 4))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("second", [5, 7])
def test_an_identical_second_run_is_logged(mode, second):
    with eqtools.Logger(sink := Memory()) as logger:
        run = Run(logger, *mode)
        logger.flush(run.feed(range(5)))
        logger.flush(run.feed(range(second)))
    assert steps_of(sink.rows) == [*range(5), *range(second)]


def test_an_overrun_is_counted_in_one_warning():
    sink = Memory()
    with pytest.warns(RuntimeWarning, match="6 row") as caught, eqtools.Logger(sink) as logger:
        logger.flush(Run(logger, 4, False).feed(range(10)))
    assert steps_of(sink.rows) == [6, 7, 8, 9] and len(caught) == 1


def test_pull_delivery_holds_a_hundred_rows_by_default():
    with eqtools.Logger(sink := Memory()) as logger:
        logger.flush(Run(logger, None, False).feed(range(100)))
    assert series(sink) == [(t, t) for t in range(100)]


def test_a_callback_needs_no_flush_whatever_the_buffer():
    with eqtools.Logger(sink := Memory()) as logger:
        Run(logger, 32).feed(range(100))
    assert series(sink) == [(t, t) for t in range(100)]


def test_a_ring_never_flushed_gets_a_warning():
    with pytest.warns(RuntimeWarning, match="logger.flush"), eqtools.Logger(Memory()) as logger:
        Run(logger, 4, False).feed(range(3))


@pytest.mark.parametrize("more", [0, 3])
def test_steps_that_take_over_the_last_flushed_state_get_a_warning(more):
    told = pytest.warns(RuntimeWarning, match="logger.flush") if more else contextlib.nullcontext()
    with told, eqtools.Logger(sink := Memory()) as logger:
        run = Run(logger, 8, False)
        run.step = jax.jit(run.step, donate_argnums=0)
        logger.flush(state := run.feed(range(8)))
        run.feed(range(more), state)
    assert len(sink.rows) == 8


@pytest.mark.parametrize("callback", [True, False])
@pytest.mark.parametrize("values", [range(6), [1] * 6], ids=["changing", "constant"])
def test_a_state_that_is_not_carried_on_is_named(callback, values):
    told = pytest.warns(RuntimeWarning, match="state is not carried on")
    with told, eqtools.Logger(Memory()) as logger:
        run = Run(logger, None, callback)
        first = run.tx.init(X)
        for value in values:
            logger.flush(run.feed([value], first))


@pytest.mark.parametrize("callback", [True, False])
def test_a_whole_restored_state_sends_no_row_again(callback):
    with eqtools.Logger() as logger:
        logger.flush(saved := Run(logger, 32, callback).feed(range(20)))
    with eqtools.Logger(sink := Memory()) as logger:
        run = Run(logger, 32, callback)
        if not callback:
            logger.rewind(20, saved)
        logger.flush(run.feed(range(20, 25), saved))
    assert series(sink) == [(t, t) for t in range(20, 25)]


def test_a_state_in_refs_can_be_flushed_and_read():
    with eqtools.Logger(sink := Memory()) as logger:
        held = jax.tree.map(jax.new_ref, Run(logger, 4, False).feed([3, 4]))
        for _ in range(5):
            logger.flush(held)
    assert series(sink) == [(0, 3), (1, 4)] and eqtools.read_metrics(held) == {"g/norm": 4}


@pytest.mark.parametrize("callback", [True, False])
@pytest.mark.parametrize("members", [False, True])
def test_pmap_adds_nothing_to_the_keys(callback, members):
    with eqtools.Logger(sink := Memory()) as logger:
        tx = stream(tap("g"), logger, callback=callback)

        def step(x):
            return tx.update(x * X, tx.init(X))[1]

        grads = np.float32([[1, 2]] * 2 if members else [1, 1])
        logger.flush(jax.pmap(jax.vmap(step) if members else step)(grads))
    expected = {"member0/g/norm": 1, "member1/g/norm": 2} if members else {"g/norm": 1}
    assert sink.rows == [{"step": 0} | expected]


@pytest.mark.parametrize("outer", [jax.grad, lambda f: jax.jit(jax.value_and_grad(f))])
def test_a_differentiated_scan_logs_each_step_once(outer):
    with eqtools.Logger(sink := Memory()) as logger:
        tx = stream(optax.chain(tap("g"), optax.scale(-0.5)), logger)

        def step(carry, _):
            updates, state = tx.update(*carry)
            return (carry[0] + updates, state), None

        def loss(x):
            return jax.lax.scan(step, (x, tx.init(x)), length=20)[0][0][0] ** 2

        outer(loss)(X)
    assert series(sink) == [(t, 0.5**t) for t in range(20)]


@pytest.mark.parametrize("devices", [1, 4])
def test_closing_waits_for_a_step_whose_results_were_dropped(devices):
    place = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[-devices:], "x"), jax.P())
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 20, lambda _, x: x @ x, x)[0, 0])
    square = jax.device_put(np.eye(400, dtype=np.float32), place)
    with eqtools.Logger(sink := Memory()) as logger:
        run = Run(logger)
        state = run.step(jax.device_put(run.tx.init(X), place), slow(square))
        logger.flush(state := run.step(state, slow(square)))
        run.step(state, slow(square))
    assert series(sink) == [(0, 1), (1, 1), (2, 1)]


def test_a_step_with_a_callback_is_dispatched_without_python(monkeypatch):
    with eqtools.Logger(sink := Memory()) as logger:
        run = Run(logger)
        state = run.feed(range(3))
        monkeypatch.setattr("jax._src.interpreters.pxla.ExecuteReplicated.__call__", None)
        run.feed([3], state)
        monkeypatch.undo()
    assert series(sink) == [(t, t) for t in range(4)]


def test_steps_and_own_metrics_stay_exact_and_plain():
    with eqtools.Logger(sink := Memory()) as logger:
        tx = stream(optax.lbfgs(linesearch=None), logger, metrics=("lr", "tokens", "big", "unsent"))
        state = eqtools.rewrap(tx, optax.lbfgs(linesearch=None).init(X), X, 2**24 + 1)
        metrics = {"lr": jnp.bfloat16(0.5), "tokens": jnp.uint32(2**32 - 1), "big": -(2**55) - 1}
        with jax.numpy_dtype_promotion("standard"):
            tx.update(X, state, X, value=2.0, metrics=metrics)
    expected = {"step": 2**24 + 1, "loss": 2.0, "lr": 0.5, "tokens": 2**32 - 1, "big": -(2**55) - 1}
    assert sink.rows == [expected]
    assert list(map(type, sink.rows[0].values())) == list(map(type, expected.values()))


@pytest.mark.parametrize("mode", MODES)
def test_each_member_of_a_sweep_has_its_own_series_on_due_steps_only(mode):
    buffer, callback = mode
    with eqtools.Logger(sink := Memory()) as logger:

        def train(rate):
            inner = instrument(optax.scale(rate), Norms(every=3))
            tx = stream(inner, logger, buffer=buffer, callback=callback)
            return jax.lax.scan(lambda s, _: tx.update(X, s, X)[::-1], tx.init(X), length=14)[0]

        state = jax.vmap(train)(jnp.float32([1, 2]))
        logger.flush(state)
    assert steps_of(sink.rows) == [0, 3, 6, 9, 12]
    for member in (0, 1):
        key = f"member{member}/norm/update"
        assert series(sink, key) == [(t, member + 1) for t in range(0, 14, 3)]
        assert eqtools.read_metrics(state)[key] == member + 1


def test_members_that_report_on_different_steps():
    with eqtools.Logger(sink := Memory()) as logger:
        tx = stream(optax.apply_if_finite(tap("g"), 9), logger, buffer=2)
        state = jax.vmap(tx.init)(np.ones((2, 1), np.float32))
        for grads in np.float32([[1, np.nan], [2, 20], [3, 30], [np.nan, 40]]):
            state = jax.jit(jax.vmap(tx.update))(grads[:, None], state)[1]
        logger.flush(state)
    assert series(sink, "member0/g/norm") == [(0, 1), (1, 2), (2, 3)]
    assert series(sink, "member1/g/norm") == [(1, 20), (2, 30), (3, 40)]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("trouble", [[50.0, 1.0, 1.0], [np.nan] * 3])
def test_the_flight_recorder_delivers_the_steps_before_an_incident(mode, trouble):
    calm = 1 + 0.1 * np.sin(np.arange(42))
    with eqtools.Logger(sink := Memory()) as logger:
        run = Run(logger, *mode, every=20, flight_recorder=4)
        state = run.feed([*calm, *trouble])
        logger.flush(wait=True)
        assert len(sink.rows) == (7 if mode[1] else 0)
        logger.flush(state)
    found = [(row["step"], row.get("flight_recorder")) for row in sink.rows]
    assert found == [(0, None), (20, None), (40, None), (38, 42), (39, 42), (41, 42), (42, 42)]
    assert sink.rows[3]["g/norm"] == np.float32(calm[38])


def test_watch_logs_one_step_in_many():
    with eqtools.Logger(sink := Memory()) as logger:
        tx = eqtools.watch(optax.identity(), logger, every=3)
        jax.lax.scan(lambda s, _: tx.update(X, s, X, value=1.0)[::-1], tx.init(X), length=7)
    assert series(sink, "loss") == series(sink, "norm/grad") == [(0, 1), (3, 1), (6, 1)]


def test_log_optax_sees_the_state_before_the_update_and_the_extras_it_names():
    def log_fn(updates, state, params, *, hint):
        return {"momentum": state.trace[0], "hint": hint}

    tx = log_optax(optax.trace(0.5), log_fn, keys=("momentum", "hint"))
    state = tx.update(X, tx.init(X), X, hint=1.0)[1]
    updates, state = tx.update(X, state, X, hint=7.0, value=3.0)
    assert eqtools.read_metrics(state) == {"momentum": 1, "hint": 7} and updates == 1.5


SGD = optax.sgd(0.1)


@pytest.mark.parametrize(
    ("build", "arguments", "message"),
    [
        (
            lambda to: stream(optax.chain(tap("a"), tap("a")), to),
            {},
            "Two readings.*'a/norm'.*name=",
        ),
        (lambda to: instrument(SGD, Norms(), Norms(every=2)), {}, "Two readings.*'norm/grad'"),
        (lambda to: instrument(SGD, Norms()), {}, r"Norms needs the params. Call `tx.update"),
        (lambda to: instrument(SGD, Curvature()), {"params": X}, "Curvature needs.*value_fn="),
        (lambda to: stream(SGD, to), {}, "nothing to record. Put `instrument`"),
        (lambda to: stream(tap("a"), to), {"metrics": {"lr": 1}}, r"pass `metrics=\('lr',\)`"),
        (lambda to: stream(tap("a"), to, metrics="step"), {}, "part of every row"),
        (lambda to: stream(stream(tap("a"), to), to), {}, "inside another"),
        (lambda to: stream(tap("a"), to, buffer=0), {}, "`buffer` must be"),
        (lambda to: log_optax(SGD, lambda *_: {"a": 1}), {}, "Declare them in `keys=`"),
    ],
)
def test_mistakes_are_told_what_to_do(build, arguments, message):
    with eqtools.Logger() as logger, pytest.raises(ValueError, match=message):
        tx = build(logger)
        tx.update(X, tx.init(X), **arguments)
