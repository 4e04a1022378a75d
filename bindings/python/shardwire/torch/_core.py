"""The library's objects, kept in step with the model's parameters."""

from __future__ import annotations

from collections.abc import Iterable

import torch

import shardwire as sw

from ._backend import backend_for
from ._memory import GatherMemory
from ._parameters import Gradients, raw_data, unguarded
from ._unit import Slot, Unit


class Core:
    def __init__(self, comm: sw.Communicator, model: sw.Model, config: sw.OptimizerConfig) -> None:
        self.comm = comm
        self.backend = backend_for(comm)
        self.device = self.backend.device
        self.stream = self.backend.stream
        self.memory = GatherMemory(self.backend)
        self.library = sw.Optimizer(comm, model, config, memory=self.memory)
        self.partition = self.library.partition
        self.units: list[Unit] = []
        self.slots: list[Slot] = []
        self.gradients = Gradients()
        self.defers = False
        self.accumulation_steps: int | None = None
        self._backward_passes = 0

    def begin_pass(self, kind: str) -> None:
        sync = "default"
        if kind == "backward":
            self.resolve_dropped_gradients()
            self.gradients.dropped.clear()
            self.gradients.expected = True
            self._backward_passes += 1
            if self.defers:
                sync = "defer"
            elif self._backward_passes == self.accumulation_steps:
                sync = "now"
        self.library.begin_pass(kind, self.stream(), sync=sync)

    def end_pass(self) -> None:
        self.library.end_pass(self.stream())

    def add_gradient(self, tensor: int, gradient: torch.Tensor) -> None:
        if gradient.layout is not torch.strided:
            name = self.slots[tensor].names[0]
            raise NotImplementedError(f"{name!r} has a sparse gradient, which is not supported")
        self.gradients.pending = True
        self.library.add_gradient(tensor, gradient.contiguous(), self.backend.reading_stream())

    def zero_grad(self) -> None:
        # Peers may hold gradients even if this rank gave none.
        if self._backward_passes:
            self.library.reducer.clear(self.stream())
        self.gradients_used()
        self.gradients.expected = False
        self.gradients.dropped.clear()

    def gradients_used(self) -> None:
        self.gradients.pending = False
        self._backward_passes = 0

    def resolve_dropped_gradients(self) -> None:
        """Treats `p.grad = None` for every trained parameter as zero_grad."""
        dropped = self.gradients.dropped
        if not (dropped and self.gradients.pending):
            return
        trained = [slot for slot in self.slots if slot.trained]
        kept = [slot for slot in trained if slot.tensor not in dropped]
        dropped.clear()
        if not kept:
            self.zero_grad()
        elif len(kept) < len(trained):
            raise RuntimeError(
                f".grad was set to None for some parameters but not for {kept[0].names[0]!r}."
                " Sharded gradients are cleared all together; to leave a parameter out of a step,"
                " set its requires_grad to False before forward"
            )

    def hold(self, units: list[Unit]) -> None:
        """Makes units whole until they are released. Collective."""
        self.partition.gather([unit.index for unit in units], self.stream())
        for unit in units:
            unit.count(holds=1)

    def release(self, units: list[Unit]) -> None:
        if not units:
            return
        for unit in units:
            unit.count(holds=-1)
        self.partition.release([unit.index for unit in units], self.stream())
        self.memory.drop_spares()

    def resident_values(self, tensor: int) -> torch.Tensor:
        with torch.inference_mode(False):
            return torch.from_dlpack(self.partition.data(tensor))  # type: ignore[attr-defined]

    def recall_moved(self) -> None:
        """Points parameters back at the memory that the library updates.

        set_(), share_memory() and cuDNN's flatten_parameters() give them memory of their own.
        """
        for slot in self.slots:
            parameter = slot.parameter
            if slot.address is None or parameter.data_ptr() == slot.address:
                continue
            moved, values = parameter.detach(), self.resident_values(slot.tensor)
            raw_data.__set__(parameter, values)
            if torch.equal(moved, values):
                slot.version = parameter._version  # Writing would round the master weights.
            else:
                parameter.data = moved

    def adopt_edits(self, units: Iterable[Unit]) -> None:
        """Has shards and master weights follow edits in place to whole units, as by clamp_()."""
        for unit in units:
            edited = [] if unit.presence.holds else unit.edited()
            with unguarded():
                for slot in edited:
                    values = slot.parameter.detach().clone()
                    self.partition.write(slot.tensor, values, stream=self.stream())
                    slot.version = slot.parameter._version

    def weights_changed(self, slots: Iterable[Slot]) -> None:
        """Has autograd refuse graphs that saved the old values, as after any change in place."""
        with unguarded():
            for slot in slots:
                torch.autograd.graph.increment_version(slot.parameter)
                slot.version = slot.parameter._version
