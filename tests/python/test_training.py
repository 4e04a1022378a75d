"""Partitions, reducers and optimizers, driven from NumPy."""

import gc
import re
from pathlib import Path

import numpy as np
import pytest

import shardwire as sw
from ranks import host_only, run_with_comm

pytestmark = host_only

SHAPES = [(3, 5), (7,), (), (0, 2)]


def describe():
    model = sw.Model(alignment=1)
    for index, shape in enumerate(SHAPES):
        model.add_tensor(model.add_unit(f"unit {index}"), f"w{index}", shape)
    return model


def values(seed):
    random = np.random.default_rng(seed)
    return [np.asarray(random.normal(size=shape), np.float32) for shape in SHAPES]


def read_all(partition):
    weights = [np.empty(shape, np.float32) for shape in SHAPES]
    for tensor, out in enumerate(weights):
        partition.read(tensor, out)
    return weights


def backward(target, gradients, **options):
    target.begin_pass("backward", **options)
    for tensor, gradient in reversed(list(enumerate(gradients))):
        target.enter(tensor)
        target.add_gradient(tensor, gradient)
        target.leave(tensor)
    target.end_pass()


def test_every_stage_takes_the_steps_of_one_process():
    expected, velocity = values(0), [0] * len(SHAPES)
    for step in (1, 2):
        mean = [(a + b) / 2 for a, b in zip(values([step, 0]), values([step, 1]), strict=True)]
        norm = np.sqrt(sum(np.sum(gradient**2) for gradient in mean))
        velocity = [0.9 * v + g / (norm + 1e-6) for v, g in zip(velocity, mean, strict=True)]
        expected = [w - 0.1 * v for w, v in zip(expected, velocity, strict=True)]

    def train(comm, stage):
        config = sw.OptimizerConfig(
            stage=stage, algorithm="sgd_momentum", clip_norm=1, keep_bytes=0, offload_ratio=0.5
        )
        with describe() as model, sw.Optimizer(comm, model, config) as optimizer:
            assert optimizer.plan.state_bytes == sw.plan_memory(model, 2, config).state_bytes > 0
            optimizer.set_group(0, settings := sw.GroupSettings(lr=0.1, momentum=0.9))
            assert optimizer.get_group(0) == settings and optimizer.loss_scale == 1
            for tensor, value in enumerate(values(0)):
                optimizer.partition.write(tensor, value)
            backward(optimizer, values([1, comm.rank]), sync="now")
            assert not optimizer.step().skipped
            backward(optimizer, values([2, comm.rank]))
            optimizer.reducer.finish()
            squares = np.array(optimizer.local_norm())
            comm.all_reduce(squares)
            assert np.sqrt(squares) == pytest.approx(norm)
            optimizer.apply(1 / (norm + 1e-6))
            shard = optimizer.partition.shard(1)
            mine = velocity[1][shard.begin :][: shard.count]
            np.testing.assert_allclose(optimizer.read_state(1, "moment1"), mine, atol=1e-6)
            assert optimizer.steps(1) == 2 and optimizer.stats()["gradient_bytes_sent"] > 0
            optimizer.write_state(1, "moment1", np.ones(shard.count, np.float32), steps=7)
            assert (optimizer.read_state(1, "moment1") == 1).all() and optimizer.steps(1) == 7
            optimizer.set_loss_scale(8)
            assert optimizer.loss_scale == 8
            for weight, reference in zip(read_all(optimizer.partition), expected, strict=True):
                np.testing.assert_allclose(weight, reference, atol=1e-6)

    run_with_comm(2, lambda comm: [train(comm, stage) for stage in (1, 2, 3)])


def test_a_partition_and_a_reducer_alone_make_an_optimizer():
    def body(comm):
        partition = sw.Partition(comm, describe(), keep_bytes=0)
        reducer = sw.Reducer(comm, describe(), op="sum", defer=True)
        backward(reducer, values(1))
        reducer.finish()
        for tensor in range(len(SHAPES)):
            partition.shard(tensor).data[...] -= reducer.shard(tensor).data
        assert reducer.used(0)
        reducer.clear()
        partition.publish()
        with partition.gathered([1]):
            partition.data(1)[0] = 100 + comm.rank
            partition.commit([1], root=2)
        partition.begin_pass("evaluate")
        partition.enter(1)
        seen = partition.data(1).copy()
        partition.leave(1)
        partition.end_pass()
        np.testing.assert_allclose(seen, [102, *(-3 * values(1)[1][1:])], rtol=1e-6)
        assert partition.tensor_info(1) == sw.TensorInfo(1, 1, False, 0, 36)

    run_with_comm(3, body)


@pytest.mark.parametrize(("reduce_dtype", "width"), [("auto", 2), (None, 4)])
def test_gradients_are_written_in_place_and_added_together(reduce_dtype, width):
    def body(comm):
        model = sw.Model(alignment=1)
        unit = model.add_unit("unit")
        for name, size in (("a", 5), ("b", 7)):
            model.add_tensor(unit, name, size, "float16")
        reducer = sw.Reducer(comm, model, op="sum", reduce_dtype=reduce_dtype)
        reducer.begin_pass("backward")
        reducer.enter(unit)
        lent = reducer.gradient_buffer(0)
        assert (lent.shape, lent.dtype) == ((5,), np.float16)
        lent[...] = 1 + comm.rank
        with pytest.raises(sw.ArgumentError, match='"b"'):
            reducer.add_gradients({0: lent, 1: np.ones(6, np.float16)})
        reducer.add_gradients({0: lent, 1: np.full(7, 0.5, np.float16)})
        reducer.leave(unit)
        reducer.end_pass()
        reducer.finish()
        for tensor, total in enumerate((6, 1.5)):
            assert (reducer.shard(tensor).data == total).all()
        assert reducer.counter("gradient_bytes_sent") == 8 * width

    run_with_comm(3, body)


def test_many_small_units_share_gathers_even_if_one_rank_runs_alone_in_between():
    units = list(range(75))

    def body(comm):
        model = sw.Model(alignment=1)
        for unit in units:
            model.add_tensor(model.add_unit(f"unit {unit}"), f"w{unit}", 5)
        partition = sw.Partition(comm, model, keep_bytes=0, prefetch_bytes=1 << 20)
        for unit in units:
            partition.write(unit, np.full(5, unit, np.float32))

        def run(kind, order):
            partition.begin_pass(kind)
            for unit in order:
                partition.enter(unit)
                assert (partition.data(unit) == unit).all()
                partition.leave(unit)
            partition.end_pass()

        for alone in (False, True, False):
            calls, misses = comm.counter("calls"), partition.counter("prefetch_misses")
            run("forward", units)
            if alone:
                with partition.gathered(units):
                    if comm.rank == 0:
                        run("evaluate", units)
            run("backward", units[::-1])
        assert partition.counter("prefetch_misses") == misses
        assert comm.counter("calls") - calls < len(units) // 2

    run_with_comm(3, body)


class Memory:
    def __init__(self):
        self.held, self.fails = {}, None

    def acquire(self, buffer, size):
        if self.fails == "acquire":
            raise MemoryError("the allocator is full")
        return self.held.setdefault(buffer, np.empty(size, np.uint8)).ctypes.data

    def release(self, buffer, address):
        assert self.held.pop(buffer).ctypes.data == address
        if self.fails == "release":
            raise LookupError("the allocator is confused")


def test_the_callers_memory_is_filled_and_its_exceptions_come_through():
    memory = Memory()
    with sw.Communicator(0, 1) as comm:
        partition = sw.Partition(comm, describe(), keep_bytes=0, memory=memory)
        partition.write(1, np.arange(7, dtype=np.float16))
        partition.gather([1])
        assert memory.held[1].view(np.float32)[:7].tolist() == list(range(7))
        memory.fails = "release"
        with pytest.raises(LookupError, match="confused"):
            partition.release([1])
        memory.fails = "acquire"
        with pytest.raises(MemoryError, match="full"):
            partition.gather([1])


def test_a_partition_in_a_cycle_gives_its_memory_back_when_collected():
    with sw.Communicator(0, 1) as comm:
        memory = Memory()
        memory.partition = sw.Partition(comm, describe(), keep_bytes=0, memory=memory)
        memory.partition.gather([0, 1])
        held = memory.held
        assert len(held) == 2
        del memory
        gc.collect()
        assert held == {} and comm.memory_usage().in_use == 0


def test_a_view_keeps_a_closed_optimizers_memory_until_it_is_dropped():
    with sw.Communicator(0, 1) as comm:
        with sw.Optimizer(comm, describe(), sw.OptimizerConfig(stage=1)) as optimizer:
            optimizer.partition.write(1, np.arange(2, dtype=np.float32), begin=5)
            weights = optimizer.partition.data(1)
        with pytest.raises(sw.Error, match="this Partition is closed"):
            optimizer.partition.publish()
        assert weights.tolist() == [0, 0, 0, 0, 0, 0, 1] and comm.memory_usage().in_use > 0
        del weights
        assert comm.memory_usage().in_use == 0


def test_an_array_that_does_not_fit_its_tensor_is_refused_by_name():
    short = np.zeros(6, np.float32)
    with sw.Communicator(0, 1) as comm, sw.Optimizer(comm, describe()) as optimizer:
        partition = optimizer.partition
        for call, message in (
            (lambda: optimizer.add_gradient(1, short), 'gradient of "w1" has 6 elements'),
            (lambda: optimizer.add_gradient(-1, short), "there is no tensor -1"),
            (lambda: optimizer.enter(1 << 32), "unit"),
            (lambda: partition.write(1, short), 'value of "w1" has 6 elements'),
            (lambda: partition.write(1, short, begin=2), "w1"),
            (lambda: partition.read(1, short), "must have 7"),
            (lambda: partition.read(1, np.zeros(7)), "holds float64, but must hold float32"),
            (lambda: optimizer.begin_pass("sideways"), "must be one of forward"),
            (lambda: sw.plan_memory(describe(), 2, sw.OptimizerConfig(stage=4)), "stage"),
        ):
            with pytest.raises(sw.ArgumentError, match=message):
                call()


def test_the_manuals_examples_run(capsys):
    manual = (Path(__file__).parents[2] / "docs/how-to/python.md").read_text()
    for example in re.findall(r"```python\n(.*?)```", manual, re.DOTALL):
        exec(example, {})
    assert "StepResult(grad_norm=8.0, skipped=False)" in capsys.readouterr().out


@pytest.mark.parametrize("elements", [(1 << 31) + 8, (1 << 32) + 8])
def test_a_plan_counts_past_32_bits(elements):
    model = sw.Model(alignment=1)
    model.add_tensor(model.add_unit("unit"), "w", elements, "bfloat16")
    plan = sw.plan_memory(model, 2, sw.OptimizerConfig(stage=3))
    assert plan.gather_bytes_sent == elements and plan.gradient_bytes_sent == 2 * elements


@pytest.mark.large
def test_a_partition_holds_values_on_both_sides_of_element_2_to_the_31():
    boundary = 1 << 31

    def body(comm):
        model = sw.Model(alignment=1)
        model.add_tensor(model.add_unit("unit"), "w", boundary + 8, "uint8", group=None)
        with sw.Partition(comm, model) as partition:
            partition.write(0, np.arange(1, 13, dtype=np.uint8), begin=boundary - 4)
            with partition.gathered([0]):
                assert partition.data(0)[boundary - 5 :].tolist() == list(range(13))

    run_with_comm(2, body, timeout=500)
