"""The types that are never converted: int8, bool and the 8-bit floats."""

import pytest
import torch
from safetensors.torch import load_file

import shardwire as sw
from ranks import host_only, run_with_comm
from shardwire import checkpoint
from shardwire.arrays import view

pytestmark = pytest.mark.parametrize("name", ["int8", "bool", "float8_e4m3fn", "float8_e5m2"])

SHAPE = (7, 37)


def every_value(name):
    """Every bit pattern of the type, with NaNs and negative zero."""
    bits = torch.arange(SHAPE[0] * SHAPE[1]) % (2 if name == "bool" else 256)
    return bits.to(torch.uint8).view(getattr(torch, name)).view(SHAPE)


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    assert torch.equal(actual.cpu().view(torch.uint8), expected.view(torch.uint8))


def frozen_model(dtype):
    model = sw.Model()
    model.add_tensor(model.add_unit("unit"), "w", SHAPE, dtype, group=None)
    return model


@host_only
def test_tensors_are_gathered_and_broadcast_and_8_bit_floats_are_not_reduced(name):
    def body(comm):
        values = every_value(name)
        out = torch.empty_like(values)
        comm.all_gather(out, values[comm.rank * 3 : 3 + comm.rank * 4], counts=[3 * 37, 4 * 37])
        assert_same_bits(out, values)
        out.view(torch.uint8).mul_(comm.rank)
        comm.broadcast(out, root=1)
        assert_same_bits(out, values)
        if name.startswith("float8"):
            with pytest.raises(sw.ArgumentError, match=f"can't reduce {name}"):
                comm.all_reduce(out, "max")

    run_with_comm(2, body)


def test_a_frozen_tensor_is_written_read_and_shared_without_dlpack_for_its_type(name):
    def body(comm):
        values = every_value(name)
        torch.Tensor.__dlpack__ = None  # In this rank's process only.
        partition = sw.Partition(comm, frozen_model(name), keep_bytes=0)
        partition.write(0, values)
        out = torch.empty_like(values)
        partition.read(0, out)
        assert_same_bits(out, values)
        with partition.gathered([0]):
            whole = view(partition.data(0), "w")
            assert whole.dtype == name
            assert_same_bits(torch.from_dlpack(whole.view("uint8")).view(values.dtype), values)
        with pytest.raises(sw.ArgumentError, match=f"is {name} and can't be written from uint8"):
            partition.write(0, values.view(torch.uint8))

    run_with_comm(3, body)


def test_an_export_keeps_the_type_and_bits_of_tensors_and_buffers(name, tmp_path):
    values = every_value(name)

    def body(comm):
        optimizer = sw.Optimizer(comm, frozen_model(values.dtype))
        optimizer.partition.write(0, values)
        with checkpoint.Extras() as extras:
            extras.add_buffer("typed", values)
            extras.add_buffer("as_bytes", values.view(torch.uint8), dtype=name)
            checkpoint.save(tmp_path / "saved", optimizer, extras)

    run_with_comm(2, body)
    sw.export(tmp_path / "saved", tmp_path / "model.safetensors", "bf16")
    exported = load_file(tmp_path / "model.safetensors")
    for key in ("w", "typed", "as_bytes"):
        assert_same_bits(exported[key], values)
