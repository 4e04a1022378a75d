"""Every private name of PyTorch that the adapter uses, and a test that they behave as it expects.

PyTorch promises nothing about them, and a change could give wrong weights instead of an error.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import itertools
import operator
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.graph import Node
from torch.utils._mode_utils import no_dispatch as no_dispatch
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

_C: Any = torch._C

# Tensors.

# Inside it, operations on a subclass skip its __torch_function__.
unguarded = _C.DisableTorchFunctionSubclass
# The stock properties, which subclasses hide. Use them under `unguarded`.
raw_data = _C.TensorBase.data
raw_grad = _C.TensorBase.grad
point_at: Callable[[torch.Tensor, torch.Tensor], None] = raw_data.__set__
# How often a tensor, or an alias other than its .data, was changed in place.
version_of: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
base_of: Callable[[torch.Tensor], torch.Tensor | None] = operator.attrgetter("_base")
# Private functions that describe a tensor or its storage, by name.
DESCRIBING = frozenset(["_is_view", "_use_count", "_has_compatible_shallow_copy_type"])
STORAGE_GETTERS = frozenset(["_typed_storage"])


is_alias_of: Callable[[torch.Tensor, torch.Tensor], bool] = _C._is_alias_of


def owner_count(tensor: Any) -> int:
    """The Python object is one owner, and so is each view and each autograd node that holds it."""
    return int(tensor._use_count())


def revive(tensor: Any) -> None:
    """Call it on a tensor from a weak reference, which only C++ may have kept alive."""
    tensor._fix_weakref()


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks)


def swap_tensors(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Exchanges all but the Python objects. Unlike .data, it can leave the meta device."""
    _C._swap_tensor_impl(tensor, other)


def tensors_in(values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


# Sharded gradients.

# How the functions on lists of tensors are named, and the one that GradScaler calls.
FOREACH_PREFIX = "_foreach_"
UNSCALE_NAME = "_amp_foreach_non_finite_check_and_unscale_"


def tensor_without_memory(kind: Any, shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """An instance of a subclass that has a __torch_dispatch__."""
    return kind._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


# Storages.

swap_memory: Any = getattr(torch.UntypedStorage, "_swap_data_ptr_", None)
CAN_SWAP_MEMORY = swap_memory is not None


def storage_at(address: int, size: int, device: torch.device) -> torch.UntypedStorage:
    """A storage that doesn't own its memory."""
    storage: torch.UntypedStorage = _C._construct_storage_from_data_pointer(address, device, size)
    return storage


def _memory_fields(storage: torch.UntypedStorage) -> Any:
    """A c10::StorageImpl's address, its deleter and that one's argument, its device and size."""
    return (ctypes.c_uint64 * 5).from_address(storage._cdata + 16)


def _swap_memory_fields(storage: torch.UntypedStorage, other: torch.UntypedStorage) -> None:
    ours, theirs = _memory_fields(storage), _memory_fields(other)
    ours[:], theirs[:] = theirs[:], ours[:]  # It calls nothing, so Ctrl-C can't part the two.


def memory_swapper() -> Callable[[torch.UntypedStorage, torch.UntypedStorage], None]:
    """swap_memory, or the same for the releases that lack it, once their layout is confirmed."""
    if CAN_SWAP_MEMORY:
        swap: Callable[[torch.UntypedStorage, torch.UntypedStorage], None] = swap_memory
        return swap
    sample = torch.UntypedStorage(1234, device="cpu")  # type: ignore[no-untyped-call]
    address, *owner, _, size = _memory_fields(sample)
    if (address, size) != (sample.data_ptr(), 1234) or address not in owner:
        raise RuntimeError(
            "SHARDWIRE_NCCL_REGISTER needs UntypedStorage._swap_data_ptr_ at stage 3, which"
            f" PyTorch {torch.__version__} lacks. Use a newer PyTorch, or unset the variable"
        )
    return _swap_memory_fields


def lies_in(tensor: torch.Tensor, storage: torch.UntypedStorage) -> bool:
    return bool(tensor.untyped_storage()._cdata == storage._cdata)


def storage_users(storage: torch.UntypedStorage) -> int:
    """Each tensor that lies in it is one, and so is the Python object."""
    return int(_C._storage_Use_Count(storage._cdata))


def forbid_reading(storage: torch.UntypedStorage, message: str) -> None:
    """Does nothing in the CPU builds of PyTorch before 2.14."""
    if forbid := getattr(_C, "_set_storage_data_ptr_access_error_msg", None):
        forbid(storage._cdata, message)


# Autograd.


def in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def in_custom_forward() -> bool:
    """Whether an autograd.Function's forward is running. It turns off both modes of autograd."""
    return not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def after_this_backward(callback: Callable[[], None]) -> None:
    """Runs `callback` when the innermost running backward ends. If that fails, it is dropped."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


# Each thread numbers its own nodes, and on a GPU autograd has a thread of its own.
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
node_number: Callable[[Node], int] = operator.methodcaller("_sequence_nr")


def is_transpose(node: Node) -> bool:
    return node.name() == "TBackward0"


def will_run(accumulator: Node) -> bool:
    """Whether the running backward adds to this .grad. torch.autograd.grad() does not."""
    try:
        return bool(_C._will_engine_execute_node(accumulator))
    except RuntimeError:
        return False


def before_each_backward(note: Callable[[Any, Any], None]) -> None:
    """From now on, note(outputs, their gradients) runs before each backward."""
    autograd: Any = torch.autograd
    run = autograd._engine_run_backward

    def note_and_run(outputs: Any, gradients: Any, *arguments: Any, **options: Any) -> Any:
        note(outputs, gradients)
        return run(outputs, gradients, *arguments, **options)

    autograd._engine_run_backward = note_and_run


def saved_operand(node: Node, index: int) -> Any:
    """An operand of a product or a quotient, which autograd keeps if the other has a gradient."""
    return getattr(node, ("_saved_self", "_saved_other")[index])


# Whether torch.func's grad, jvp, vmap or their like is running.
in_func_transform: Callable[[], bool] = _C._are_functorch_transforms_active
outside_func_transforms = _C._DisableFuncTorch

# The compiler.


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """As torch.compiler.disable, which imports the compiler and costs more than most hooks do.

    It holds once self_test() has run.
    """
    set_eval_frame = _C._dynamo.eval_frame.set_eval_frame

    def outside_the_compiler(*arguments: Any, **options: Any) -> Any:
        prior = set_eval_frame(None)
        if prior is None:
            return function(*arguments, **options)
        try:
            return function(*arguments, **options)
        finally:
            set_eval_frame(prior)

    vars(outside_the_compiler)["_torchdynamo_disable"] = True
    return outside_the_compiler


def compiler_is_looking() -> bool:
    """Whether torch.compile is building a graph on this thread, and so not running the model."""
    return getattr(torch._guards._TLS, "compile_context", None) is not None


def hidden_from_compiler(guard: Callable[..., Any]) -> Any:
    """A __torch_function__ that is there when the model runs, but not while it is compiled.

    `guard` gets three arguments of no use before the usual ones. PyTorch swallows an exception in
    looking the attribute up, so a run does that with built-in code alone, which Ctrl-C can't enter.
    """
    getters = {
        False: functools.partial(functools.partial, guard),
        True: lambda *_: _C._disabled_torch_function_impl,
    }
    contexts = itertools.starmap(
        getattr, itertools.repeat((torch._guards._TLS, "compile_context", None))
    )
    chosen = map(getters.__getitem__, map(bool, contexts))
    getter = type("Getter", (), {"__call__": property(functools.partial(next, chosen))})
    return type("HiddenGuard", (), {"__get__": getter()})()


def watch_function_nodes(note: Callable[[Node], None]) -> None:
    """From now on, `note` gets the node of each autograd.Function as it is made."""
    node_class: Any = torch.autograd.function.BackwardCFunction
    node_class.__init__ = never_compiled(note)


def wrap_compiled_graphs(wrap: Callable[[Any, list[Any], list[Any]], Any]) -> None:
    """From now on, wrap(graph, its parameters, its example inputs) runs in each graph's place."""
    graph_class = importlib.import_module("torch._dynamo.output_graph").OutputGraph
    compile_graph = graph_class.call_user_compiler

    def compile_and_wrap(graph: Any, module: nn.Module, *arguments: Any) -> Any:
        parameters, inputs = list(module.parameters()), list(graph.example_inputs())
        return wrap(compile_graph(graph, module, *arguments), parameters, inputs)

    graph_class.call_user_compiler = compile_and_wrap


# Modules.

# Where torch.compile and checkpoint_wrapper keep the module that they wrap.
WRAPPED_CHILDREN = ("_orig_mod", "_checkpoint_wrapped_module")
# A module's own tables, with the entries that are None or repeat another.
child_table: Callable[[nn.Module], dict[str, nn.Module | None]] = operator.attrgetter("_modules")
parameter_table: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_parameters")
buffer_table: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_buffers")
unsaved_buffers: Callable[[nn.Module], set[str]] = operator.attrgetter(
    "_non_persistent_buffers_set"
)
# What a module's constructor calls to set its tensors. MultiheadAttention has the second.
RESET_METHODS = ("reset_parameters", "_reset_parameters")
# The code that runs a module and its hooks, and the code behind Module.to() and its like.
CALL_CODE = nn.Module._call_impl.__code__
CONVERT_CODE = nn.Module._apply.__code__


def frames() -> Iterator[FrameType]:
    """This thread's stack, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def running_calls(module_id: int) -> int:
    """How many calls of a module are on this thread's stack."""
    calls = (frame for frame in frames() if frame.f_code is CALL_CODE)
    return sum(id(frame.f_locals["self"]) == module_id for frame in calls)


def run_forward_hook_last(module: Any, hook_id: int) -> None:
    module._forward_hooks.move_to_end(hook_id)


# Optimizers and torch.distributed.


def wrap_step_in_hooks(optimizer: Any) -> None:
    optimizer._patch_step_function()


def without_hooks(step: Any) -> Any:
    """A method of an optimizer class, as it was before wrap_step_in_hooks()."""
    return step.__wrapped__ if getattr(step, "hooked", False) else step


def optimizer_hooks(optimizer: Any) -> dict[str, dict[int, Any]]:
    """The attributes that hold an optimizer's hooks."""
    attributes = vars(optimizer).items()
    return {k: v for k, v in attributes if k.startswith("_optimizer_") and k.endswith("_hooks")}


def hooks_around(optimizer: Any, method: str, side: str) -> list[Any]:
    return list(getattr(optimizer, f"_optimizer_{method}_{side}_hooks").values())


def leave_unscaling_to_scalers(optimizer: Any) -> None:
    """Otherwise a GradScaler expects the step of an optimizer with fused=True to unscale."""
    optimizer._step_supports_amp_scaling = False


TorchDispatchMode: Any = importlib.import_module("torch.utils._python_dispatch").TorchDispatchMode


def is_collective(operator: Any) -> bool:
    return operator.namespace in ("c10d", "_c10d_functional")


def seen_by_schedulers(step: Any) -> None:
    """A scheduler warns unless it finds its mark on the method `step`."""
    step._wrapped_by_lr_sched = True


def tell_schedulers_of_step(optimizer: Any) -> None:
    optimizer._opt_called = True


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def default_group_timeouts() -> list[float]:
    """The seconds that its store and each of its back ends wait, where they tell."""
    group: Any = torch.distributed.group.WORLD
    limits = [default_store().timeout, getattr(group, "_timeout", None)]
    for device in group._device_types:
        options = getattr(group._get_backend(device), "options", None)
        limits.append(getattr(options, "_timeout", None))
    return [limit.total_seconds() for limit in limits if limit is not None]


# Older releases drop the Python half of a Work that their C++ holds, and then wait for ever.
KEEPS_PYTHON_WORK = torch.__version__ >= "2.8"


def work_from_future(future: Any) -> Any:
    return _C._distributed_c10d._create_work_from_future(future)


def premul_factor(op: Any, device: torch.device) -> Any:
    factor = op.__getstate__()[1]
    return factor.detach().to(device).reshape(()) if isinstance(factor, torch.Tensor) else factor


class MessageOrigin(NamedTuple):
    blocking: bool = False  # From send or recv, not isend or irecv.
    place: int = 0  # In the list of batch_isend_irecv.
    batch_size: int = 0


def message_origin() -> MessageOrigin:
    """What a group's send or recv serves, which PyTorch doesn't tell a group written in Python."""
    module = vars(torch.distributed.distributed_c10d)
    for frame in itertools.islice(frames(), 16):  # A __torch_function__ may lie between.
        name = frame.f_code.co_name if frame.f_globals is module else None
        if name in ("send", "recv"):
            return MessageOrigin(blocking=True)
        if name == "batch_isend_irecv":
            variables = frame.f_locals
            return MessageOrigin(False, len(variables["reqs"]), len(variables["p2p_op_list"]))
    return MessageOrigin()


def _alias(name: str) -> Any:
    return property(operator.attrgetter(name))


class WorkInPython(getattr(torch.distributed, "Work", object)):  # type: ignore[misc]
    _source_rank = _alias("source_rank")


class GroupInPython(getattr(torch.distributed, "ProcessGroup", object)):  # type: ignore[misc]
    """Answers what a stock group asks of its back ends, of which one in Python has none."""

    supports_splitting = supports_coalescing = False
    _allgather_base = _alias("all_gather_single")
    _reduce_scatter_base = _alias("reduce_scatter_single")
    _start_coalescing = _alias("start_coalescing")
    _end_coalescing = _alias("end_coalescing")

    def __init__(self, backend_name: str, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self._names = {"backend": backend_name, "group": "", "description": "undefined"}

    def getBackendName(self) -> str:
        return self._names["backend"]

    def getGroupName(self) -> str:
        return self._names["group"]

    def setGroupName(self, name: str) -> None:
        self._names["group"] = name

    def getGroupDesc(self) -> str:
        return self._names["description"]

    def setGroupDesc(self, description: str) -> None:
        self._names["description"] = description

    name = _get_backend_name = getBackendName
    group_name, _set_group_name = property(getGroupName), setGroupName
    group_desc, _set_group_desc = property(getGroupDesc), setGroupDesc

    @property
    def _device_types(self) -> list[torch.device]:
        # While a group is being made, PyTorch 2.16 looks for the back end of any device here.
        made = self in torch.distributed.distributed_c10d._world.pg_map
        return [torch.device("cpu"), torch.device("cuda")] if made else []

    def _get_backend(self, device: torch.device) -> GroupInPython:
        return self

    def _has_hooks(self) -> bool:
        return False


def running_ddp() -> nn.Module | None:
    """The DistributedDataParallel whose forward is running."""
    return nn.parallel.DistributedDataParallel._active_ddp_module


def is_flattened_by_fsdp(parameter: torch.Tensor) -> bool:
    return bool(getattr(parameter, "_fsdp_flattened", False))


# The self-test. Each check yields pairs of a behaviour and whether it holds.

_Findings = Iterator[tuple[str, bool]]


def _check_tensors() -> _Findings:
    class Refusing(torch.Tensor):
        __torch_function__: Any = classmethod(lambda *_: NotImplemented)

    weight, values = nn.Parameter(torch.zeros(2)), torch.ones(4)
    yield "counting owners", owner_count(weight) == 1 and base_of(weight[1:]) is weight
    before = version_of(weight)
    raw_data.__set__(weight, values[2:])
    yield "repointing", is_alias_of(weight, values) and lies_in(weight, values.untyped_storage())
    weight.detach().add_(1)
    yield "counting edits", version_of(weight) == before + 1
    revive(weight)
    values.__class__ = Refusing
    with unguarded():
        yield "skipping guards", values.tolist() == [1, 1, 2, 2]
    piece = torch.ones(2).untyped_storage()[4:]
    alias = torch.empty(0).set_(piece)
    yield "counting aliases", storage_users(piece) == 2 and alias.untyped_storage() is piece
    blank = torch.zeros(1, device="meta")
    swap_tensors(blank, torch.ones(1))
    yield "leaving the meta device", blank.tolist() == [1]
    if CAN_SWAP_MEMORY:
        empty = torch.zeros(0).untyped_storage()
        swap_memory(blank.untyped_storage(), empty)
        yield "swapping memory", (blank.untyped_storage().nbytes(), empty.nbytes()) == (0, 4)


def _check_autograd() -> _Findings:
    weight, events = nn.Parameter(torch.ones(2, 2)), []
    first = next_node_number()
    turned: Any = weight.t()
    loss: Any = (weight * 2).sum() + turned.sum()
    yield "numbering nodes", first == node_number(turned.grad_fn) < node_number(loss.grad_fn)
    yield "naming nodes", is_transpose(turned.grad_fn)
    yield "reading operands", saved_operand(torch.mul(loss, 3).grad_fn, 1) == 3  # type: ignore[arg-type]
    yield "counting owners", owner_count(weight) > 2 and not has_gradient_hooks(weight)

    def started(_gradients: Any) -> None:
        events.append(in_backward() and will_run(turned.grad_fn.next_functions[0][0]))
        after_this_backward(lambda: events.append(raw_grad.__get__(weight) is not None))

    loss.grad_fn.register_prehook(started)
    loss.backward()
    yield "following backward", events == [True, True] and not in_backward()

    class Probe(torch.autograd.Function):
        forward: Any = staticmethod(lambda _context: in_custom_forward())

    probe: Any = Probe
    with torch.no_grad():
        yield "noticing custom functions", probe.apply() and not in_custom_forward()


def _check_modules() -> _Findings:
    module, events = nn.Identity(), []
    hook = module.register_forward_hook(lambda *_: events.append(running_calls(id(module))))
    module.register_forward_hook(lambda *_: events.append(0))
    run_forward_hook_last(module, hook.id)
    module(None)
    yield "following a module's call", events == [0, 1] and not running_calls(id(module))
    module.register_buffer("table", None)
    yield "listing buffers", set(buffer_table(module)) - unsaved_buffers(module) == {"table"}
    with torch._guards.compile_context(torch._guards.CompileContext(None)):
        yield "noticing the compiler", compiler_is_looking()
    yield "telling what is running", not (compiler_is_looking() or in_func_transform())
    yield "finding DistributedDataParallel", isinstance(running_ddp(), nn.Module | None)


@functools.cache
def self_test() -> None:
    """Raises unless this PyTorch behaves as the adapter expects. It draws no random numbers."""
    cause = None
    try:
        importlib.import_module("torch._dynamo.eval_frame").skip_code(never_compiled(id).__code__)
        with torch.device("cpu"), torch.inference_mode(False), torch.enable_grad():
            findings = [*_check_tensors(), *_check_autograd(), *_check_modules()]
        fault = ", ".join(behaviour for behaviour, holds in findings if not holds)
    except Exception as error:
        fault, cause = f"{type(error).__name__}: {error}", error
    if fault:
        raise RuntimeError(
            f"PyTorch {torch.__version__} has changed something that Shardwire relies on ({fault})."
            " Use a version that docs/how-to/pytorch.md lists, or a newer Shardwire"
        ) from cause
