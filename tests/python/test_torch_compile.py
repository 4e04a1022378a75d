"""torch.compile builds the same graphs at stage 3 as at stage 2, and they train as unsharded."""

import copy
import gc
import importlib
import re
import sys
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import shardwire.torch as swt
from ranks import DEVICE, run_ranks
from shardwire.torch._gatherer import Hold
from unsharded import (
    RELEASING,
    WIDTH,
    Block,
    Net,
    assert_same_weights,
    batch,
    build,
    penalized,
    penalties,
    ranks,
    reference_step,
    run,
    sgd,
    shard,
    sharded_step,
    squares,
)

whole_graphs = pytest.mark.skipif(
    torch.__version__ < "2.5", reason="PyTorch 2.4 makes smaller graphs of these, at any stage"
)


@pytest.fixture(autouse=True)
def inductor_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "inductor"))
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    # Each rank would import the compiler again. But that may start CUDA, and in 2.4 its workers.
    if DEVICE == "cpu" and torch.__version__ >= "2.5":
        for module in ("torch._inductor.compile_fx", "torch._functorch.compilers", "networkx"):
            importlib.import_module(module)


class Recorder:
    """A back end that notes the operations of each graph, and hands it to a real one."""

    def __init__(self, backend):
        self.backend = torch._dynamo.lookup_backend(backend)
        self.graphs = []

    def __call__(self, graph, inputs):
        calls = [node for node in graph.graph.nodes if node.op.startswith("call")]
        self.graphs.append([re.sub(r" at 0x\w+", "", str(node.target)) for node in calls])
        return self.backend(graph, inputs)


def each_block(model, backend):
    for block in model.blocks:
        block.compile(backend=backend)
    return model


def each_forward_as_one_graph(model, backend):
    for block in model.blocks:
        block.forward = torch.compile(block.forward, backend=backend, fullgraph=True)
    return model


def whole_model(model, backend):
    return torch.compile(model, backend=backend)


def compare_compiled(compile_with, backend="aot_eager", make=Net, loss=squares):
    """Trains at stages 2 and 3, with two passes a step. Returns the graphs, which must be alike."""
    initial = build(make)
    reference = copy.deepcopy(initial)
    plain = sgd(reference)
    for step in range(3):
        reference_step(reference, plain, loss, step, passes=2)
    graphs = {}
    for stage in (2, 3):
        torch._dynamo.reset()
        recorder, model = Recorder(backend), copy.deepcopy(initial)
        model, optimizer = swt.shard(model, sgd(model), stage=stage, **RELEASING)
        compiled = compile_with(model, recorder)
        sharded_step(compiled, optimizer, loss, 0, passes=2)
        graphs[stage] = list(recorder.graphs)
        with torch._dynamo.config.patch(error_on_recompile=True):
            for step in (1, 2):
                sharded_step(compiled, optimizer, loss, step, passes=2)
        assert recorder.graphs == graphs[stage]
        assert_same_weights(model, reference)
    assert optimizer.stats()["gathers"] > 0
    assert graphs[3] == graphs[2] != []
    return graphs[3]


def assert_a_block_is_one_graph(graphs):
    (block, *_) = [graph for graph in graphs if "tanh" in str(graph)]
    assert len(block) == 5, block  # The norm, two linear layers, tanh and the sum.


@pytest.mark.parametrize(
    "compile_with",
    [each_block, each_forward_as_one_graph, pytest.param(whole_model, marks=whole_graphs)],
)
@pytest.mark.parametrize(("world_size", "backend"), [(1, "eager"), (3, "aot_eager")])
def test_a_block_is_one_graph_that_is_never_rebuilt(world_size, backend, compile_with):
    run(world_size, lambda: assert_a_block_is_one_graph(compare_compiled(compile_with, backend)))


class Stashing(Block):
    """Its penalty comes from a graph of its own, which runs after the output's."""

    def forward(self, x):
        y = super().forward(x)
        torch._dynamo.graph_break()
        self.penalty = (self.up.weight.t() @ self.up.weight).square().mean()
        return y


@whole_graphs
@pytest.mark.parametrize("world_size", [1])
def test_inductor_builds_the_same_graphs_and_reads_no_released_weight(world_size):
    def body():
        for compile_with in (each_block, whole_model):
            graphs = compare_compiled(compile_with, "inductor", partial(Net, Stashing), penalized)
            assert_a_block_is_one_graph(graphs)
        model, _ = shard()
        block = model.blocks[0]
        block.forward = torch.compile(block.forward)
        x = batch(0).requires_grad_()
        block(x)
        with pytest.raises(RuntimeError, match=r"'blocks\.0\.norm\.weight' is released"):
            block.forward(x)

    run_ranks(world_size, lambda _: body(), timeout=500)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("loss", [penalized, penalties])
def test_backward_finds_a_graph_whose_result_the_block_does_not_return(backend, loss):
    run(2, compare_compiled, each_block, backend, partial(Net, Stashing), loss)


@pytest.mark.parametrize("reentrant", [False, True])
@whole_graphs
def test_activation_checkpointing_around_and_inside_compiled_blocks(reentrant):
    def around(net, x):
        for block in net.blocks:
            x = checkpoint(block, x, use_reentrant=reentrant)
        return net.last(x)

    class Inside(Block):
        def forward(self, x):
            return checkpoint(partial(Block.forward, self), x, use_reentrant=reentrant)

    def body():
        compare_compiled(each_block, make=partial(Net, run=around))
        compare_compiled(each_block, make=partial(Net, Inside))

    run(2, body)


@whole_graphs
@pytest.mark.parametrize(("world_size", "backend"), [(1, "inductor"), (2, "aot_eager")])
def test_views_of_weights_may_enter_and_leave_graphs(world_size, backend):
    class Viewing(Block):
        def forward(self, x):
            self.rows = self.up.weight[3:7]
            self.halves = self.down.weight.chunk(2)
            torch._dynamo.graph_break()
            y = super().forward(x) * self.rows + x @ self.down.weight.T[:WIDTH]
            return y, self.up.weight.split(4)[:2]

    def tables(net, x):
        for block in net.blocks:
            x, (first, second) = block(x)
            x = x * first + second
        return x

    def body():
        make = partial(Net, Viewing, run=tables)
        compare_compiled(each_block, backend, make)
        model = each_block(shard(make)[0], backend)
        block = model.blocks[0]
        model(batch(0))
        for name, view in [("up", block.rows), *(("down", half) for half in block.halves)]:
            with pytest.raises(RuntimeError, match=rf"'blocks\.0\.{name}\.weight' is released"):
                view.sum()

    run_ranks(world_size, lambda _: body(), timeout=500)


@whole_graphs
def test_a_block_may_ask_whether_a_weight_is_trained():
    class Asking(Block):
        def forward(self, x):
            return super().forward(x) if self.up.weight.requires_grad else x

    def body():
        graphs = compare_compiled(each_forward_as_one_graph, "eager", partial(Net, Asking))
        assert_a_block_is_one_graph(graphs)

    run(1, body)


def test_blocks_may_be_compiled_before_shard_and_meet_new_shapes_between_passes():
    def loss(model, rank, step):
        return model(batch(rank, step, shape=(2 + step // 100, WIDTH))).square().mean()

    def body():
        reference, model, recorder = build(), build(), Recorder("aot_eager")
        compile_block = partial(torch.compile, backend=recorder, fullgraph=True)
        model.blocks = nn.ModuleList(map(compile_block, model.blocks))
        model, optimizer = swt.shard(model, sgd(model), **RELEASING)
        reference_step(reference, sgd(reference), loss, 0, passes=2)
        sharded_step(model, optimizer, loss, 0, passes=2)
        assert_a_block_is_one_graph(recorder.graphs)
        assert len(optimizer._state.units) == 1 + len(model.blocks)
        for name, value in swt.full_state_dict(model).items():
            expected = reference.get_parameter(name.replace("._orig_mod", ""))
            torch.testing.assert_close(value, expected, check_device=False)

    run(2, body)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_code_can_describe_a_released_weight_but_not_read_it(backend):
    def body():
        model, optimizer = shard()
        weight, views = model.blocks[0].up.weight, []
        total = torch.compile(lambda tensor: tensor.sum(), backend=backend)

        def while_whole(*_):
            views.append(weight.detach()[1:])
            expected = build().blocks[0].up.weight
            torch.testing.assert_close(total(weight), expected.sum())
            torch.testing.assert_close(total(views[0]), expected[1:].sum())

        hook = model.blocks[0].register_forward_hook(while_whole)
        squares(model, ranks()[0], 0)
        hook.remove()
        for tensor in (weight, *views):
            with pytest.raises(RuntimeError, match=r"'blocks\.0\.up\.weight' is released"):
                total(tensor)
        like = torch.compile(lambda x: x.to(weight.dtype) * weight.shape[0], backend=backend)
        assert like(torch.ones(1, dtype=torch.float64)).tolist() == [2 * WIDTH + 1]
        sharded_step(model, optimizer, squares, 0)

    run(2, body)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_model_may_be_collected_while_another_is_compiled(stage):
    def body():
        errors = []
        sys.unraisablehook = errors.append
        model, optimizer = shard(stage=stage)
        loss = squares(model, 0, 0)
        optimizer._state.gatherer.hold(Hold(optimizer._state.units))
        state = weakref.ref(optimizer._state)
        with FakeTensorMode():
            del model, optimizer
            gc.collect()
        assert state() is None
        assert [error.exc_value for error in errors] == []
        assert loss > 0

    run(1, body)
