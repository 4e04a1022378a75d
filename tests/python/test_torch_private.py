"""The adapter keeps PyTorch's private names in one module, and notices when they change."""

import ast
import re
from pathlib import Path

import pytest
import torch

import shardwire.torch as swt
from ranks import run_ranks
from shardwire.torch import _private
from unsharded import assert_trains_like, build, sgd

# Private attributes that the adapter reads from its own objects.
OWN = {"_tag", "_state", "_scaling", "_route", "_routes", "_keep_state_view", "_assign"}
OWN |= {"_loss_divisor", "_add_gradients_at", "_set_steps", "_next_structs", "_array"}
OWN |= {"_ask", "_poll_quietly", "_meet", "_then", "_like"}


def private_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "sys"):
            yield from re.findall(r"^_[^_].*", node.attr)
        elif isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            yield from re.findall(r"[ .](_[^_]\w*)", ast.unparse(node))


def test_no_other_module_uses_a_private_name():
    found = {
        path.name: set(private_names(path)) - OWN
        for path in Path(swt.__file__).parent.rglob("*.py")
    }
    assert {"_use_count", "_pytree"} <= found.pop("_private.py")
    assert {name: names for name, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "message"),
    [
        (torch._C, "_current_graph_task_id", lambda: -1, "following backward"),
        (torch.Tensor, "_use_count", lambda _: 1, "counting owners"),
        (torch._C, "_swap_tensor_impl", None, "TypeError"),
    ],
)
def test_a_changed_pytorch_is_refused_before_the_model_changes(owner, name, replacement, message):
    def body(_rank):
        _private.self_test.cache_clear()
        model = build()
        optimizer, random_state = sgd(model), torch.get_rng_state()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, replacement)
            with pytest.raises(RuntimeError, match=f"PyTorch .* has changed .*{message}"):
                swt.shard(model, optimizer)
        with torch.inference_mode(), torch.device("meta"):
            _private.self_test()
        assert torch.equal(torch.get_rng_state(), random_state)
        assert_trains_like(build(), *swt.shard(model, optimizer))

    run_ranks(1, body)
