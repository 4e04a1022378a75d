"""Each call of torch.distributed on Shardwire's back end, against plain arithmetic."""

import functools
import itertools
import threading
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp
from torch.distributed.device_mesh import init_device_mesh

from groups import HAS_QUEUED_COLLECTIVES, cpu_only, one_and_three, run_in_group, seconds
from ranks import DEVICE

REDUCTIONS = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}
INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.uint32)
INTEGERS += (torch.int64, torch.uint64, torch.bool)
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def numbers(*seeds, rows=3):
    """Small whole numbers, so that every type holds their sums and products exactly."""
    generator = torch.Generator().manual_seed(hash(seeds) % 2**31)
    return torch.randint(4, (rows, 5), generator=generator)


def dense(values, dtype=torch.float32):
    values = values * (1 + 2j) if dtype.is_complex else values
    return values.to(dtype, copy=True).to(DEVICE)


def strided(values, dtype=torch.float32):
    return dense(torch.stack([values, values], -1), dtype)[..., 1]


def assert_holds(tensor, values):
    expected = dense(values, tensor.dtype)
    assert (tensor.shape, tensor.tolist()) == (expected.shape, expected.tolist())


def blocking(call, *arguments, **options):
    assert call(*arguments, **options) is None


def queued(call, *arguments, **options):
    work = call(*arguments, **options, async_op=True)
    assert work.wait()
    assert work.is_completed() or DEVICE == "cuda"


def by_future(call, *arguments, **options):
    call(*arguments, **options, async_op=True).get_future().wait()


def check_moves(rank, size, run, make, rows):
    """`rows(sender, receiver)` is the height of what one rank has for another."""
    ranks, root = range(size), size - 1

    def part(sender, receiver, height=None):
        return numbers(sender, receiver, rows=rows(sender, receiver) if height is None else height)

    def blank(values):
        return make(torch.full_like(values, 7))

    x = make(part(rank, 0, rows(root, 0)))
    run(dist.broadcast, x, root)
    assert_holds(x, part(root, 0))

    mine, column = make(part(rank, 0)), [part(peer, 0) for peer in ranks]
    outs = [blank(values) for values in column]
    run(dist.all_gather, outs, mine)
    list(map(assert_holds, outs, column))

    outs = [blank(values) for values in column] if rank == root else []
    run(dist.gather, mine, outs or None, root)
    list(map(assert_holds, outs, column))

    out = blank(column[rank])
    run(dist.scatter, out, list(map(make, column)) if rank == root else None, root)
    assert_holds(out, column[rank])

    sent, received = [part(rank, peer) for peer in ranks], [part(peer, rank) for peer in ranks]
    outs = [blank(values) for values in received]
    run(dist.all_to_all, outs, list(map(make, sent)))
    list(map(assert_holds, outs, received))

    out, x = blank(torch.cat(received)), make(torch.cat(sent))
    run(dist.all_to_all_single, out, x, list(map(len, received)), list(map(len, sent)))
    assert_holds(out, torch.cat(received))

    if len({rows(*pair) for pair in itertools.product(ranks, ranks)}) == 1:
        run(dist.all_to_all_single, x, x)
        assert_holds(x, torch.cat(received))
        run(dist.all_gather_into_tensor, out, mine)
        assert_holds(out, torch.cat(column))
        if hasattr(dist, "gather_single"):
            run(dist.gather_single, mine, x if rank == root else None, root)
            assert_holds(x, torch.cat(column if rank == root else received))


def check_reductions(rank, size, run, make, op, combine):
    def total(*seeds, rows=3):
        return combine([numbers(peer, *seeds, rows=rows) for peer in range(size)])

    x = make(numbers(rank))
    run(dist.all_reduce, x, op)
    assert_holds(x, total())

    x = make(numbers(rank))
    run(dist.reduce, x, size - 1, op)
    assert_holds(x, total() if rank == size - 1 else numbers(rank))

    x = make(torch.cat([numbers(rank, peer) for peer in range(size)]))
    out = make(numbers())
    run(dist.reduce_scatter_tensor, out, x, op)
    assert_holds(out, total(rank))

    uneven = [make(numbers(rank, peer, rows=2 * peer)) for peer in range(size)]
    out = make(numbers(rows=2 * rank))
    run(dist.reduce_scatter, out, uneven, op)
    assert_holds(out, total(rank, rows=2 * rank))
    assert_holds(uneven[-1], numbers(rank, size - 1, rows=2 * size - 2))


@one_and_three
def test_data_of_any_type_and_layout_moves(world_size):
    heights = (lambda *_: 3, lambda *_: 0, lambda sender, receiver: (sender + 2 * receiver) % 3)
    dtypes = (torch.float32, torch.bool, torch.int16, torch.float8_e4m3fnuz)

    def body(rank):
        warnings.simplefilter("ignore", FutureWarning)
        for run, layout, rows in itertools.product((blocking, queued), (dense, strided), heights):
            for dtype in dtypes:
                check_moves(rank, world_size, run, functools.partial(layout, dtype=dtype), rows)
        check_moves(rank, world_size, by_future, strided, heights[0])
        if torch.__version__ >= "2.8":  # Older ones convert only some of a call's tensors.
            complex_values = functools.partial(dense, dtype=torch.complex64)
            check_moves(rank, world_size, blocking, complex_values, heights[0])
        large = torch.arange(300_001)
        check_moves(rank, world_size, queued, dense, lambda *_: 20_001)
        x = dense(large * (rank + 1), torch.int64)
        dist.all_reduce(x)
        assert_holds(x, large * sum(range(world_size + 1)))

    run_in_group(world_size, body)


@one_and_three
def test_each_operation_reduces_each_type(world_size):
    def body(rank):
        warnings.simplefilter("ignore", FutureWarning)
        check = functools.partial(check_reductions, rank, world_size)
        ways = itertools.cycle(itertools.product((blocking, queued, by_future), (dense, strided)))
        for op, operation in REDUCTIONS.items():
            bitwise = "bitwise" in operation.__name__
            for dtype in INTEGERS if bitwise else INTEGERS + FLOATS:
                run, layout = next(ways)

                def combine(parts, operation=operation, dtype=dtype):
                    parts = [part.bool() if dtype == torch.bool else part for part in parts]
                    return functools.reduce(operation, parts)

                check(run, functools.partial(layout, dtype=dtype), op, combine)
        for dtype, (run, layout) in zip((torch.float64, torch.complex128) * 3, ways, strict=False):
            make = functools.partial(layout, dtype=dtype)
            check(run, make, ReduceOp.SUM, sum)
            check(run, make, ReduceOp.AVG, lambda parts: sum(parts).double() / world_size)
        for factor in (0.25, torch.tensor([0.25], device=DEVICE)):
            check(queued, dense, dist._make_nccl_premul_sum(factor), lambda parts: sum(parts) / 4)

    run_in_group(world_size, body)


@one_and_three
def test_outputs_may_be_inputs_parameters_or_lazy_tensors(world_size):
    def body(rank):
        warnings.simplefilter("ignore", FutureWarning)
        ranks, world = range(world_size), dist.group.WORLD
        column = [numbers(peer) for peer in ranks]
        whole = dense(torch.cat([values * (peer == rank) for peer, values in enumerate(column)]))
        dist.all_gather_into_tensor(whole, whole.chunk(world_size)[rank])
        assert_holds(whole, torch.cat(column))
        dist.reduce_scatter_tensor(whole.chunk(world_size)[rank], whole)
        assert_holds(whole.chunk(world_size)[rank], world_size * column[rank])
        for place in (0, rank):
            outs = [dense(column[rank]) for _ in ranks]
            dist.all_gather(outs, outs[place])
            list(map(assert_holds, outs, column))
            dist.reduce_scatter(outs[place], outs)
            assert_holds(outs[place], world_size * column[rank])
        both = [dense(numbers(rank, peer)) for peer in ranks]
        dist.all_to_all(both, both)
        list(map(assert_holds, both, [numbers(peer, rank) for peer in ranks]))

        weight = torch.nn.Parameter(dense(column[rank]).T)
        with torch.inference_mode():
            inferred = strided(column[rank])
        lazy = functional.all_reduce(dense(column[rank]), "max", world)
        conjugate = dense(column[rank], torch.complex64).conj()
        for tensor in (weight, inferred, lazy):
            by_future(dist.all_reduce, tensor)
        dist.reduce(conjugate, 0)
        assert_holds(weight.detach().T, sum(column))
        assert_holds(inferred, sum(column))
        assert_holds(lazy + 0, world_size * torch.stack(column).amax(0))
        assert_holds(conjugate.conj(), column[rank] if rank else sum(column))
        scalar = dense(torch.tensor(rank))
        world.allreduce(scalar).wait()
        assert scalar.item() == sum(ranks)

    run_in_group(world_size, body)


@one_and_three
def test_coalesced_functional_and_object_collectives(world_size):
    def body(rank):
        warnings.simplefilter("ignore", FutureWarning)
        ranks, world = range(world_size), dist.group.WORLD
        values = [[numbers(peer, i, rows=i * world_size) for peer in ranks] for i in (1, 2)]
        totals, wholes = [sum(each) for each in values], [torch.cat(each) for each in values]
        parts = [total.chunk(world_size)[rank] for total in totals]

        def mine():
            return [dense(values[0][rank]), strided(values[1][rank])]

        def check(tensors, expected):
            for tensor, each in zip(tensors, expected, strict=True):
                assert_holds(tensor + 0, each)

        xs = mine()
        check(dist.all_reduce_coalesced(xs, async_op=True).wait(), totals)
        outs = [mine() for _ in ranks]
        dist.all_gather_coalesced(outs, mine())
        for peer in ranks:
            check(outs[peer], [each[peer] for each in values])
        for device in (None, torch.device(DEVICE)):
            outs = [dense(0 * whole) for whole in wholes]
            with dist._coalescing_manager(device=device, async_ops=True) as manager:
                list(map(dist.all_gather_into_tensor, outs, mine()))
            manager.wait()
            check(outs, wholes)

        x = mine()[0]
        check(functional.all_reduce_coalesced([x, dense(values[1][rank])], "sum", world), totals)
        check(functional.all_gather_into_tensor_coalesced([x, x], world), wholes[:1] * 2)
        check(functional.reduce_scatter_tensor_coalesced([x], "sum", [0], world), parts[:1])
        check([functional.all_gather_tensor(x, 0, world)], wholes[:1])
        check([functional.reduce_scatter_tensor(x, "sum", 0, world)], parts[:1])
        check([functional.broadcast(x, 0, world)], values[0][:1])
        exchanged = torch.stack([each[rank] for each in values[0]])
        check([functional.all_to_all_single(x, None, None, world)], [exchanged])

        objects = [{"rank": peer, "text": "x" * 100 * peer} for peer in ranks]
        got = [None] * world_size
        dist.all_gather_object(got, objects[rank])
        assert got == objects
        got = [None] * world_size
        dist.gather_object(objects[rank], None if rank else got)
        dist.broadcast_object_list(got)
        assert got == objects
        dist.scatter_object_list(got, None if rank else objects)
        assert got[0] == objects[rank]
        dist.barrier()
        dist.barrier(async_op=True).wait()
        world.monitored_barrier(seconds(60))

    run_in_group(world_size, body)


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_messages_pair_in_order_and_a_batch_proceeds_together(world_size):
    def body(rank):
        following, preceding = (rank + 1) % world_size, (rank - 1) % world_size
        for make, rows in ((dense, 70_001), (strided, 3), (dense, 0)):
            outs = [make(numbers(rows=rows), torch.int16) for _ in range(2)]
            xs = [make(numbers(rank, i, rows=rows), torch.int16) for i in range(2)]
            batch = [dist.P2POp(dist.isend, x, following) for x in xs]
            batch += [dist.P2POp(dist.irecv, out, preceding) for out in outs]
            for work in dist.batch_isend_irecv(batch):
                work.wait()
            list(map(assert_holds, outs, [numbers(preceding, i, rows=rows) for i in range(2)]))
        out = dense(numbers())
        with dist._coalescing_manager(device=out.device):
            dist.irecv(out, preceding)
            dist.isend(dense(numbers(rank)), following)
        assert_holds(out, numbers(preceding))
        if rank == 0 and world_size > 1:
            dist.send(dense(numbers(1)), 1)
            dist.isend(strided(numbers(2)), 1).wait()
            dist.send_object_list(["an object"], 1)
        elif rank == 1:
            assert dist.recv(out, None if world_size == 2 else 0) == 0
            assert_holds(out, numbers(1))
            dist.batch_isend_irecv([dist.P2POp(dist.irecv, out, 0)])[0].wait()
            assert_holds(out, numbers(2))
            dist.recv_object_list(got := [None], 0)
            assert got == ["an object"]
        dist.barrier()

    run_in_group(world_size, body)


@cpu_only
def test_messages_wait_neither_for_each_other_nor_for_collectives_or_threads():
    def body(rank):
        peer, x = 1 - rank, dense(numbers(rank, rows=70_001))
        expected = numbers(peer, rows=70_001)
        out = 0 * x
        for work in (dist.irecv(out, peer), dist.isend(x, peer)):
            work.wait()
        assert_holds(out, expected)

        sending, outs = dist.isend(x, peer), [dense(numbers()), dense(numbers())]
        assert not sending.is_completed()
        dist.all_to_all(outs, [dense(numbers(rank))] * 2)
        assert_holds(outs[peer], numbers(peer))
        dist.recv(out.zero_(), peer)
        sending.wait()
        assert_holds(out, expected)

        sender = threading.Timer(0.05, dist.send, [x, peer])
        sender.start()
        dist.recv(out.zero_(), peer)
        sender.join()
        assert_holds(out, expected)

    run_in_group(2, body)


@cpu_only
@pytest.mark.skipif(not HAS_QUEUED_COLLECTIVES, reason="collectives block on this PyTorch")
def test_queued_work_holds_its_tensors_until_it_ends_and_no_longer():
    def body(rank):
        x, out, signal = dense(numbers(rank)), strided(numbers(rank)), dense(numbers())
        if rank == 1:
            dist.recv(signal, 0)
        dist.all_reduce(x, async_op=True)
        dist.all_reduce(out, async_op=True)
        work, dropped = dist.all_reduce(dense(numbers(rank)), async_op=True), weakref.ref(x)
        del x

        def again(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()

        twice = work.get_future().then(again)
        if rank == 0:
            with pytest.raises(RuntimeError, match=r"has not ended after 0\.05 s"):
                work.wait(seconds(0.05))
            assert dropped() is not None and not (work.is_completed() or twice.done())
            dist.send(signal, 1)
        assert_holds(twice.wait()[0], 2 * (numbers(0) + numbers(1)))
        assert work.wait(seconds(60)) and work.is_success()
        dist.barrier()
        assert dropped() is None
        assert_holds(out, numbers(0) + numbers(1))

    run_in_group(2, body)


@cpu_only
@pytest.mark.skipif(not HAS_QUEUED_COLLECTIVES, reason="collectives block on this PyTorch")
def test_queued_work_keeps_memory_that_its_tensor_has_left():
    def body(rank):
        x, out, signal = torch.ones(1 << 23), torch.zeros(1 << 22), torch.zeros(1)
        if rank == 1:
            dist.recv(signal, 0)
        work = dist.reduce_scatter_tensor(out, x, async_op=True)
        x.data = torch.empty(0)
        if rank == 0:
            dist.send(signal, 1)
        work.wait()
        return out.unique().tolist()

    assert run_in_group(2, body) == [[2]] * 2


def test_calls_on_one_tensor_keep_their_order_whatever_its_layout_and_take_short_forms():
    def body(rank):
        total, group = numbers(0) + numbers(1), dist.group.WORLD
        for first, second in itertools.product((torch.t, torch.detach), repeat=2):
            x = dense(numbers(rank))
            works = [dist.all_reduce(view(x), async_op=True) for view in (first, second)]
            dist.broadcast(first(x), 0)
            for work in works:
                work.wait()
            assert_holds(x, 2 * total)
        x, outs = dense(numbers(rank)), [dense(numbers()), dense(numbers())]
        group.allgather(outs, x).wait()
        group.allreduce(x, op=ReduceOp.MAX).wait()
        group.broadcast(outs[rank], root=1).wait()
        assert_holds(x, torch.maximum(numbers(0), numbers(1)))
        assert_holds(outs[0], numbers(1 - rank))

    run_in_group(2, body)


def test_subgroups_and_meshes_have_their_own_ranks():
    def body(rank):
        some = dist.new_group([1, 3])
        mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("down", "across"))
        x = dense(torch.tensor([rank]))
        if rank in (1, 3):
            assert (dist.get_backend(some), some.name()) == ("shardwire", "shardwire")
            dist.broadcast(x, 3, some)
            dist.destroy_process_group(some)
        dist.all_reduce(x, group=mesh.get_group("across"))
        return functional.all_gather_tensor(x, 0, mesh["down"]).tolist()

    assert run_in_group(4, body) == [[3, 5]] * 4


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
@one_and_three
def test_calls_are_ordered_with_the_current_stream(world_size):
    def body(_rank):
        for run in (blocking, queued, by_future):
            with torch.cuda.stream(torch.cuda.Stream()):
                x = torch.zeros(1 << 22, device="cuda")
                torch.cuda._sleep(50_000_000)
                run(dist.all_reduce, x.add_(1))
                assert x.mul_(2).unique().tolist() == [2 * world_size]
        dist.all_reduce(on_cpu := torch.ones(1))
        assert on_cpu.item() == world_size

    run_in_group(world_size, body)
