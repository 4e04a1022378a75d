"""Update rules of the caller's own, driven from NumPy."""

import numpy as np
import pytest

import shardwire as sw
from ranks import host_only, run_with_comm

pytestmark = host_only

SHAPES = [(3, 5), (7,), (), (4, 6), (0, 2), (2, 2)]
LION, CENTERED = (0, 1, 2), (3, 4, 5)
IDLE = 1


def describe():
    model = sw.Model(alignment=1)
    rules = [
        model.add_rule("lion", [0], {"momentum": "float32", "steps": np.int64}),
        model.add_rule("centered", [1], {"last": np.float16}, whole=True),
    ]
    unit = model.add_unit("unit")
    for index, shape in enumerate(SHAPES):
        model.add_tensor(unit, f"w{index}", shape, group=int(index in CENTERED))
    return model, rules


def values(seed):
    random = np.random.default_rng(seed)
    return [np.asarray(random.normal(size=shape), np.float32) for shape in SHAPES]


def apply_rule(tensor, weights, gradient, state, step):
    if tensor in LION:
        weights -= 0.1 * np.sign(0.9 * state["momentum"] + 0.1 * gradient)
        state["momentum"][:] = 0.99 * state["momentum"] + 0.01 * gradient
        state["steps"][:] = step
    else:
        weights -= gradient - gradient.mean() + state["last"]
        state["last"][:] = step


def backward(optimizer, gradients):
    optimizer.begin_pass("backward")
    optimizer.enter(0)
    optimizer.reducer.add_gradients({t: g for t, g in enumerate(gradients) if t != IDLE})
    optimizer.leave(0)
    optimizer.end_pass()


def test_rules_take_the_steps_of_one_process():
    expected = [weight.reshape(-1) for weight in values(0)]
    states = [{key: np.zeros(w.size) for key in ("momentum", "steps", "last")} for w in expected]
    norms = {}
    for step in (1, 2):
        mean = [sum(g) / 3 for g in zip(*(values([step, r]) for r in range(3)), strict=True)]
        norms[step] = [0 if t == IDLE else np.linalg.norm(g) for t, g in enumerate(mean)]
        scale = 0.5 if step == 2 else 1 / np.linalg.norm(norms[step])
        for tensor, gradient in enumerate(mean):
            if tensor != IDLE and gradient.size:
                apply_rule(tensor, expected[tensor], scale * gradient.ravel(), states[tensor], step)

    def train(comm, config):
        model, rules = describe()
        with sw.Optimizer(comm, model, config) as optimizer:
            for tensor, weight in enumerate(values(0)):
                optimizer.partition.write(tensor, weight)
            for step, scale in ((1, None), (2, 0.5)):
                backward(optimizer, values([step, comm.rank]))
                optimizer.reducer.finish()
                np.testing.assert_allclose(optimizer.reducer.norms(), norms[step], rtol=1e-5)
                for rule in rules:
                    result = optimizer.begin_update(rule, scale=scale, settings_hash=-step)
                    assert result.grad_norm == pytest.approx(np.linalg.norm(norms[step]))
                    while batch := optimizer.next_batch():
                        for p in batch:
                            assert (p.group, p.count) == (p.tensor in CENTERED, len(p.weights))
                            apply_rule(p.tensor, p.weights, p.gradient, p.state, p.step)
                    optimizer.end_update()

            optimizer.begin_update(rules[0], scope="edit")
            for piece in optimizer.next_batch():
                assert piece.gradient is None
                wanted = expected[piece.tensor][piece.begin : piece.begin + piece.count]
                np.testing.assert_allclose(piece.weights, wanted, atol=1e-5)
            optimizer.end_update()

            tier = "host" if config.offload_ratio else "device"
            for tensor, shape in enumerate(SHAPES):
                whole = np.empty(shape, np.float32)
                optimizer.partition.read(tensor, whole)
                np.testing.assert_allclose(whole.ravel(), expected[tensor], atol=1e-5)
                wanted = states[tensor] | {"master": expected[tensor]}
                for name in ["master", *(["momentum", "steps"] if tensor in LION else ["last"])]:
                    shard = optimizer.state_shard(tensor, name, tier)
                    own = wanted[name][shard.begin : shard.begin + shard.count]
                    np.testing.assert_allclose(shard.data, own, atol=1e-5)
                    total = np.array([shard.count])
                    comm.all_reduce(total)
                    assert total == whole.size

    def body(comm):
        train(comm, sw.OptimizerConfig(stage=1, clip_norm=1.0))
        train(comm, sw.OptimizerConfig(stage=3, clip_norm=1.0, keep_bytes=0, offload_ratio=1.0))

    run_with_comm(3, body)


def test_bad_arguments_are_refused_and_change_nothing():
    def body(comm):
        model, (lion, _) = describe()
        for state in ({"master": "float32"}, {"x": "float32", "": "int8"}, {"x": "text"}):
            with pytest.raises(sw.ArgumentError):
                model.add_rule("other", [2], state)
        assert model.add_rule("other", [2]) == 3
        with sw.Optimizer(comm, model) as optimizer:
            for options in ({"scope": "some"}, {"scale": "1"}, {"settings_hash": 1 << 63}):
                with pytest.raises(sw.ArgumentError, match=next(iter(options))):
                    optimizer.begin_update(lion, **options)
            with pytest.raises(sw.ArgumentError, match="trained with lion"):
                optimizer.state_shard(0, "last")
            with pytest.raises(sw.ArgumentError, match="no tensor 9"):
                optimizer.state_shard(9, "master")
            with pytest.raises(sw.Error, match="no update is under way"):
                optimizer.next_batch()

    run_with_comm(1, body)


def test_a_rank_whose_arguments_are_refused_leaves_no_other_waiting():
    def body(comm):
        model, (lion, _) = describe()
        with sw.Optimizer(comm, model) as optimizer:
            # The other rank gets the reason, unless this one has gone on to its next call by then.
            cause = "scope must be one of" + ("|rank 0 refused it" if comm.rank else "")
            with pytest.raises(sw.Error, match=cause):
                optimizer.begin_update(lion, scope="used" if comm.rank else "some")
            with pytest.raises(sw.Error):  # The other rank's error has ended the job.
                comm.barrier()

    run_with_comm(2, body)
