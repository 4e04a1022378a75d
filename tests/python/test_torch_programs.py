"""Random programs of edits, saves, loads, gathers, interrupts and steps, beside plain PyTorch."""

import contextlib
import copy
import gc
import os
import random

import pytest
import torch

import shardwire as sw
import shardwire.torch as swt
from interrupting import interrupted_at
from ranks import DEVICE, run_ranks
from unsharded import RELEASING, STAGES, Net, batch, build, ranks, squares

PROGRAMS = int(os.environ.get("SHARDWIRE_TEST_PROGRAMS", "25"))
# A step moves a weight by less than bfloat16 can show, and both sides compute it exactly.
RATE = 2.0**-8


class Plain:
    """Mixed precision by its definition: a master weight counts while it rounds to its weight."""

    def __init__(self, dtype):
        self.model = build(small).to(dtype)
        self.masters = {name: p.detach() for name, p in build(small).named_parameters()}
        self.gradients = {}

    def backward(self, seed):
        world_size, sums = ranks()[1], {}
        for rank in range(world_size):
            squares(self.model, rank, seed).backward()
            for name, p in self.model.named_parameters():
                sums[name] = sums.get(name, 0) + p.grad.float()
                p.grad = None
        for name, total in sums.items():
            self.gradients[name] = self.gradients.get(name, 0) + total / world_size

    def exact_weights(self):
        return {
            name: torch.where(self.masters[name].to(p.dtype) == p, self.masters[name], p.data)
            for name, p in self.model.named_parameters()
        }

    def step(self):
        exact = self.exact_weights()
        self.set({name: exact[name] - RATE * self.gradients[name] for name in exact})
        self.gradients = {}

    def set(self, weights):
        self.masters = weights
        self.model.load_state_dict(weights)


class Editable(Net):
    def edit(self, name, edit):
        return edit(self.get_parameter(name))


def small():
    return Editable(depth=2)


def scaled_in_place(p):
    with torch.no_grad():
        p.mul_(0.5)


def assigned(p):
    p.data = p.data.flip(0)


def moved(p):
    with torch.no_grad():
        p.set_(p.flip(-1))


def swapped_and_back(p):
    kept = p.data
    p.data = torch.ones_like(kept)
    p.data = kept


def through_numpy(p):
    if DEVICE == "cpu":
        p.detach().view(torch.uint8).numpy().reshape(-1)[:4] = 0


EDITS = [
    scaled_in_place,
    assigned,
    moved,
    swapped_and_back,
    through_numpy,
    lambda p: p.data.clamp_(-9, 9),
    lambda p: p.data.clamp_(-0.25, 0.25),
    lambda p: p[:1].data.zero_(),
    lambda p: p.detach()[-1:].neg_(),
]


class Program:
    def __init__(self, seed, folder):
        self.random = choose = random.Random(seed)
        self.options = {
            "stage": choose.choice([*STAGES, 3, 3]),
            "dtype": choose.choice([torch.float32, torch.bfloat16]),
            "offload_ratio": choose.choice([0, 0, 0.4, 1]),
            **choose.choice([RELEASING, RELEASING, {"keep_bytes": 512}]),
        }
        if self.options["stage"] == 3:
            self.options["offload_params"] = choose.random() < 0.2
        model = build(small)
        optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
        self.model, self.optimizer = swt.shard(model, optimizer, **self.options)
        self.plain = Plain(self.options["dtype"])
        self.folder, self.saved = folder, None
        self.history = []
        self.gathers = []  # For each that is open, whether it writes.

    def run(self, length):
        moves = [self.step, self.backward, self.edit, self.edit_in_forward, self.gather]
        moves += [self.step, self.save, self.load, self.load_weights, self.interrupt, self.clear]
        moves += [self.edit_in_method, self.swap_around_a_save, self.edit_through_kept_alias]
        for _ in range(length):
            move = self.random.choice(moves)
            self.history.append(move.__name__)
            move()
            if self.random.random() < 0.3:
                self.check()

    def check(self):
        actual, expected = swt.full_state_dict(self.model), self.plain.model.state_dict()
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6, check_device=False)

    def check_masters(self):
        if self.options["dtype"] == torch.bfloat16:
            swt.save(self.folder / "masters", self.model, self.optimizer)
            exact, _ = swt.shard(build(small))
            swt.load(self.folder / "masters", exact)
            actual, expected = dict(swt.full_state_dict(exact)), self.plain.exact_weights()
            torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6, check_device=False)

    def backward(self):
        seed = self.random.randrange(1000)
        squares(self.model, ranks()[0], seed).backward()
        self.plain.backward(seed)

    def step(self):
        self.backward()
        self.optimizer.step()
        self.plain.step()

    def clear(self):
        self.random.choice([self.model, self.optimizer]).zero_grad()
        self.plain.gradients = {}

    def pick_edit(self):
        name = self.random.choice(list(self.plain.masters))
        edit = self.random.choice(EDITS)
        self.history.append(f"{name}: edit {EDITS.index(edit)}")
        return name, edit

    def edit(self):
        """Outside a writing gather, it is either made or refused."""
        name, edit = self.pick_edit()
        try:
            edit(self.model.get_parameter(name))
        except RuntimeError as error:
            assert "released" in str(error) and not self.gathers
        else:
            edit(self.plain.model.get_parameter(name))

    def edit_in_method(self):
        name, edit = self.pick_edit()
        for model in (self.model, self.plain.model):
            model.edit(name, edit)

    def swap_around_a_save(self):
        name = self.random.choice(list(self.plain.masters))
        alias = self.random.choice([lambda p: p.data, lambda p: p.detach().view(-1)])
        models = self.model, self.plain.model
        backups = [model.edit(name, alias) for model in models]
        for model in models:
            model.edit(name, assigned)
        self.save()
        for model, old in zip(models, backups, strict=True):
            model.edit(name, lambda p, old=old: setattr(p, "data", old.view(p.shape)))

    def edit_through_kept_alias(self):
        """It is either made or refused."""
        name = self.random.choice(list(self.plain.masters))
        with swt.gathered(self.model):
            kept = self.model.get_parameter(name)[:1].data
        kept.add_(1)
        try:
            swt.full_state_dict(self.model)
        except RuntimeError as error:
            assert "was edited after it was released" in str(error)
        else:
            self.plain.model.get_parameter(name)[:1].data.add_(1)

    def edit_in_forward(self):
        name, edit = self.pick_edit()
        path, _, leaf = name.rpartition(".")
        for model in (self.model, self.plain.model):
            layer = model.get_submodule(path)
            hook = layer.register_forward_pre_hook(lambda m, _: (edit(getattr(m, leaf)), None)[1])
            with hook:
                model(batch(0))

    def gather(self):
        if len(self.gathers) == 2:
            return
        self.gathers.append(write := self.random.random() < 0.6)
        self.history.append(f"(write={write}")
        try:
            with swt.gathered(self.model, write=write):
                self.run(self.random.randrange(4))
        except RuntimeError as error:
            if write or "without write=True" not in str(error):
                raise
        self.history.append(")")
        self.gathers.pop()

    def save(self):
        if self.plain.gradients:
            with pytest.raises(sw.Error, match="would lose the gradients"):
                swt.save(self.folder, self.model, self.optimizer)
        else:
            swt.save(self.folder, self.model, self.optimizer)
            self.saved = self.plain.exact_weights()

    def load(self):
        if self.saved is not None:
            swt.load(self.folder, self.model, self.optimizer)
            self.plain.set(self.saved)
            self.plain.gradients = {}

    def load_weights(self):
        dtype = self.random.choice([torch.float32, self.options["dtype"]])
        weights = build(small, seed=self.random.randrange(2)).to(dtype).state_dict()
        swt.load_weights(self.model, weights)
        if dtype == torch.float32:
            self.plain.set(copy.deepcopy(dict(weights)))
        else:
            self.plain.model.load_state_dict(weights)

    def interrupt(self):
        """Several ranks can go on only if they stop at the same place, as in a hook."""
        place = self.random.randrange(900)
        if ranks()[1] == 1:
            with interrupted_at(place):
                squares(self.model, 0, 0).backward()
        else:
            layer = self.model.blocks[place % 2].up
            hook = layer.register_forward_hook(ctrl_c if place % 4 < 2 else ctrl_c_in_backward)
            with hook, contextlib.suppress(KeyboardInterrupt):
                squares(self.model, 0, 0).backward()
        self.clear()


def ctrl_c(*_):
    raise KeyboardInterrupt


def ctrl_c_in_backward(_module, _inputs, output):
    output.register_hook(ctrl_c)


@pytest.mark.parametrize("world_size", [1, 2, 3, 4])
def test_a_random_program_gives_plain_weights(tmp_path, world_size):
    def body(_rank):
        gc.disable()  # Python drops an interrupt in a destructor.
        for index in range(PROGRAMS * 2 // world_size):
            seed = 4 * index + world_size
            program = Program(seed, tmp_path / str(seed))
            try:
                program.run(14)
                program.step()
                program.check()
                program.check_masters()
            except Exception as error:
                raise AssertionError(seed, program.options, program.history) from error

    run_ranks(world_size, body, timeout=120 + PROGRAMS)
