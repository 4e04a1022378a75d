"""Checkpoints of rules' state and of tensor data, against the same training in plain NumPy."""

import json
import pathlib
import random

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

import shardwire as sw
from ranks import host_only, run_with_comm
from shardwire import checkpoint

pytestmark = host_only

# Two ranks wrote it with save_trained(), and chunks of 64 bytes.
FIXTURE = pathlib.Path(__file__).parents[1] / "checkpoint/fixtures/version2"

# Keys made of a state's and a tensor's names would collide: "m" of "a/b" with "m/a" of "b", and
# "data" with the tensor's data.
RULES = {
    'by "elements"/名': {"m": "float32", "m/a": "float16", "data": "int64"},
    "whole": {"moment1": "float32", "seen": "uint8"},
}
ELEMENTS, WHOLE = RULES
RULE_OF_GROUP = {1: ELEMENTS, 2: WHOLE}
TENSORS = {
    "embed": ((10, 7), "bfloat16", 0),
    "a/b": ((67,), "float16", 1),
    "b": ((2,), "float32", 1),
    "matrix": ((9, 5), "bfloat16", 2),
    'a "quoted"\\name': ((3, 11), "float32", 2),
    "scalar": ((), "float32", 2),
    "empty": ((0, 4), "float32", 2),
    "frozen": ((5,), "float16", None),
}
SETTINGS = sw.GroupSettings(lr=0, beta1=0.5, beta2=0.75)
RULE_SETTINGS = sw.GroupSettings(lr=0.25, momentum=0.5)  # AdamW would refuse a momentum.


def first_weights(name):
    count = int(np.prod(TENSORS[name][0]))
    return (len(name) + np.arange(count) / 8).astype(np.float32)


def update(weights, state, begin, step):
    """Both rules' arithmetic. It is exact, and differs for each element, state and step."""
    index = np.arange(begin, begin + len(weights))
    for name, values in state.items():
        values += ((index + len(name)) % 13 * step).astype(values.dtype)
        weights -= values.astype(np.float32) / 4096


def expected(name, steps):
    weights, group = first_weights(name), TENSORS[name][2]
    if group == 0:  # The gradients are 2.
        moments = {"moment1": 2 - 2 * 0.5**steps, "moment2": 4 - 4 * 0.75**steps}
        return {"master": weights} | {key: np.full(70, value) for key, value in moments.items()}
    types = RULES[RULE_OF_GROUP[group]]
    state = {key: np.zeros(len(weights), dtype) for key, dtype in types.items()}
    for step in range(1, steps + 1):
        update(weights, state, 0, step)
    return {"master": weights} | state


def data_of(name):
    return b"" if name in ("b", "empty") else b"\0" + name.encode() * 20


class Job:
    def __init__(self, comm, rules=RULES, whole=(WHOLE,), tensors=TENSORS, alignment=1, **config):
        model = sw.Model(alignment=alignment)
        self.rules = [
            model.add_rule(name, [group], state, whole=name in whole)
            for group, (name, state) in enumerate(rules.items(), 1)
        ]
        units = [model.add_unit("first"), model.add_unit("second")]
        self.ids = {
            name: model.add_tensor(units[len(name) % 2], name, shape, dtype, group=group)
            for name, (shape, dtype, group) in tensors.items()
        }
        if "embed" in tensors:
            model.add_alias(self.ids["embed"], "head")
        self.trained = {name: id for name, id in self.ids.items() if tensors[name][2] is not None}
        self.comm = comm
        self.optimizer = sw.Optimizer(comm, model, sw.OptimizerConfig(groups=3, **config))

    def train(self, steps):
        optimizer = self.optimizer
        for _ in range(steps):
            optimizer.begin_pass("backward")
            for name, id in self.trained.items():
                optimizer.add_gradient(
                    id, np.full_like(first_weights(name), 2 * optimizer.loss_scale)
                )
            optimizer.end_pass()
            optimizer.step()
            for rule in self.rules:
                optimizer.begin_update(rule)
                while pieces := optimizer.next_batch():
                    for piece in pieces:
                        state = {key: np.asarray(array) for key, array in piece.state.items()}
                        update(np.asarray(piece.weights), state, piece.begin, piece.step)
                optimizer.end_update()

    def check(self, steps):
        """Compares what this rank holds, and returns how many elements of state that is."""
        held = dict.fromkeys(self.trained, 0)
        for name, id in self.trained.items():
            for index, (key, values) in enumerate(expected(name, steps).items()):
                for tier in ("device", "host"):
                    shard = self.optimizer.state_shard(id, key, tier)
                    wanted = values[shard.begin : shard.begin + shard.count].tolist()
                    # Three ranks' mean of the gradients may be inexact.
                    wanted = pytest.approx(wanted, 1e-6) if name == "embed" and index else wanted
                    assert np.asarray(shard.data).tolist() == wanted, (name, key)
                    held[name] += shard.count if index == 1 else 0
            assert name == "empty" or self.optimizer.steps(id) == steps
        return held


def save_trained(comm, folder, **options):
    job = Job(comm, **options)
    for name, id in job.ids.items():
        job.optimizer.partition.write(id, first_weights(name))
    for group, settings in enumerate((SETTINGS, RULE_SETTINGS, RULE_SETTINGS)):
        job.optimizer.set_group(group, settings)
    job.train(2)
    held = job.check(2)
    with checkpoint.Extras(b"rank %d" % comm.rank) as extras:
        extras.add_buffer("mean", np.full(2, comm.rank, np.float32))
        for name, id in job.trained.items():
            key = list(expected(name, 0))[1]
            shards = [job.optimizer.state_shard(id, key, tier) for tier in ("device", "host")]
            first = held[name] and any(shard.count and shard.begin == 0 for shard in shards)
            data = data_of(name)
            extras.set_tensor_data(id, data if first or not data else b"not the first holder's")
        checkpoint.save(folder, job.optimizer, extras)


def resume(comm, folder, **options):
    job = Job(comm, **options)
    with checkpoint.Extras() as extras:
        extras.add_buffer("mean", np.zeros(2, np.float32))
        for id in job.trained.values():
            extras.set_tensor_data(id, b"stale")
        checkpoint.load(folder, job.optimizer, extras)
        held = job.check(2)
        for name, id in job.trained.items():
            assert extras.tensor_data(id) == (data_of(name) if held[name] else b""), name
    assert [job.optimizer.get_group(group) for group in (0, 2)] == [SETTINGS, RULE_SETTINGS]
    frozen = np.empty(5, np.float16)
    job.optimizer.partition.read(job.ids["frozen"], frozen)
    assert np.array_equal(frozen, first_weights("frozen"))
    job.train(1)
    job.check(3)
    return held


def assert_all_is_held(ranks):
    for name in ranks[0]:
        assert sum(held[name] for held in ranks) == len(first_weights(name))


def random_layout(seed):
    choose = random.Random(seed).choice
    order = choose([1, -1])
    return {
        "rules": {name: dict(list(state.items())[::order]) for name, state in RULES.items()},
        "whole": choose([(), (WHOLE,), (ELEMENTS,), (ELEMENTS, WHOLE)]),
        "tensors": dict(list(TENSORS.items())[:: choose([1, -1])]),
        "alignment": choose([1, None]),
        "stage": choose([1, 2, 3]),
        "offload_ratio": choose([0, 0.4, 1]),
    }


def test_state_resumes_in_any_layout_and_as_either_kind_of_rule(tmp_path):
    saved = []
    for size in (3, 1, 4, 2):
        folders = [tmp_path / f"{size}-{index}" for index in range(3)]
        saved += folders

        def body(comm, folders=folders, saved=saved):
            for folder in folders:
                save_trained(comm, folder, **random_layout(folder.name))
            return [
                resume(comm, path, **random_layout(f"{comm.world_size}{path.name}"))
                for path in saved
            ]

        for ranks in zip(*run_with_comm(size, body), strict=True):
            assert_all_is_held(ranks)


def test_version_2_loads():
    assert_all_is_held(run_with_comm(3, lambda comm: resume(comm, FIXTURE, offload_ratio=0.5)))
    assert checkpoint.read_data(FIXTURE, 1) == b"rank 1"


def test_version_2_exports(tmp_path):
    sw.export(FIXTURE, tmp_path / "out", "fp32")
    wanted = {name: expected(name, 2)["master"] for name in TENSORS if name != "frozen"}
    wanted |= {"head": wanted["embed"], "frozen": first_weights("frozen"), "mean": np.zeros(2)}
    exported = {name: array.ravel().tolist() for name, array in load_file(tmp_path / "out").items()}
    assert exported == {name: array.tolist() for name, array in wanted.items()}


def test_the_specification_and_the_safetensors_package_suffice_to_read_state():
    manifest = json.loads((FIXTURE / "manifest.json").read_bytes())
    optimizer = manifest["optimizer"]

    def entry(rank, key):
        with safe_open(FIXTURE / manifest["files"][rank]["name"], "numpy") as file:
            return file.get_tensor(key)

    for tensor in manifest["tensors"][:-1]:
        name, state = tensor["name"], {}
        rule = optimizer["rules"][optimizer["groups"][tensor["group"]]["rule"]]
        ranks = [piece["rank"] for piece in tensor.get("state_ranges", tensor["ranges"])]
        for index, spec in enumerate(rule["states"]):
            pieces = [entry(rank, f"state{index}/{name}") for rank in ranks]
            state[spec["name"]] = [value for piece in pieces for value in piece]
        assert state == {key: v.tolist() for key, v in expected(name, 2).items() if key != "master"}
        data = entry(tensor["data_rank"], f"data/{name}") if "data_rank" in tensor else b""
        assert bytes(data) == data_of(name)


def test_a_tensor_of_another_rule_is_refused_by_name_and_nothing_changes(tmp_path):
    whole = RULES[WHOLE]
    saved = r'"matrix" is trained with the rule "whole" \(F32 "moment1", U8 "seen"\) in the check'
    cases = [
        ({"other": whole}, {}, saved + '.* but with the rule "other"'),
        ({WHOLE: whole | {"seen": "int32"}}, {}, saved + '.* I32 "seen"'),
        ({WHOLE: whole | {"more": "float32"}}, {}, saved + '.* F32 "more"'),
        ({WHOLE: {}}, {}, saved + ".*no state"),
        ({}, {}, saved + '.* but with the built-in "adamw"'),
        ({WHOLE: whole}, {"algorithm": "adam"}, '"embed" is trained with the built-in "adamw"'),
    ]

    def body(comm):
        save_trained(comm, tmp_path)
        for rule, config, message in cases:
            job = Job(comm, {ELEMENTS: RULES[ELEMENTS]} | rule, **config)
            with checkpoint.Extras(b"mine") as extras:
                extras.add_buffer("mean", np.zeros(2, np.float32))
                extras.set_tensor_data(0, b"mine too")
                with pytest.raises(sw.Error, match=message):
                    checkpoint.load(tmp_path, job.optimizer, extras)
                assert (extras.data, extras.tensor_data(0)) == (b"mine", b"mine too")
                assert not np.any(job.optimizer.read_state(job.ids["a/b"], "master"))
                checkpoint.load(tmp_path, job.optimizer, extras, weights_only=True)
                assert (extras.tensor_data(0), extras.tensor_data(1)) == (b"mine too", b"")

    run_with_comm(2, body)


def test_the_algorithm_matters_only_to_its_tensors(tmp_path):
    tensors = {name: spec for name, spec in TENSORS.items() if name != "embed"}

    def body(comm):
        source = Job(comm, tensors=tensors, algorithm="sgd_momentum")
        source.optimizer.set_group(0, RULE_SETTINGS)
        source.optimizer.set_group(1, RULE_SETTINGS)
        checkpoint.save(tmp_path, source.optimizer)
        job = Job(comm, tensors=tensors)
        checkpoint.load(tmp_path, job.optimizer)
        assert job.optimizer.get_group(0) == sw.GroupSettings()
        assert job.optimizer.get_group(1) == RULE_SETTINGS

    run_with_comm(1, body)


def test_tensor_data_is_checked_and_is_no_part_of_the_weights(tmp_path):
    large = random.Random(1).randbytes(600_001)  # Several chunks.

    def body(comm):
        job = Job(comm)
        matrix, frozen = job.ids["matrix"], job.ids["frozen"]
        with checkpoint.Extras() as extras, checkpoint.Extras() as loaded:
            with pytest.raises(sw.ArgumentError, match="must be bytes"):
                extras.set_tensor_data(0, "text")
            with pytest.raises(sw.ArgumentError, match="tensor"):
                extras.tensor_data(-1)
            for tensor, message in ((frozen, '"frozen", which is frozen'), (99, "no tensor 99")):
                extras.set_tensor_data(tensor, b"x" * comm.rank)
                with pytest.raises(sw.ArgumentError, match=message):
                    checkpoint.save(tmp_path / "never", job.optimizer, extras)
                extras.set_tensor_data(tensor, b"")
            extras.set_tensor_data(matrix, large)
            checkpoint.save(tmp_path / "all", job.optimizer, extras)
            checkpoint.save(tmp_path / "weights", job.optimizer, extras, weights_only=True)

            # A partial load leaves the data of the tensors that it passes over.
            more = Job(comm, tensors=TENSORS | {"new": ((4,), "float32", 1)})
            loaded.set_tensor_data(more.ids["new"], b"kept")
            checkpoint.load(tmp_path / "all", more.optimizer, loaded, partial=True)
            assert loaded.tensor_data(more.ids["new"]) == b"kept"
            return loaded.tensor_data(matrix)

    assert sorted(run_with_comm(2, body)) == [b"", large]
    assert sum(file.stat().st_size for file in (tmp_path / "weights").iterdir()) < 10_000

    victim = max((tmp_path / "all").iterdir(), key=lambda file: file.stat().st_size)
    victim.write_bytes(victim.read_bytes().replace(large[-20:], bytes(20)))
    assert checkpoint.read_data(tmp_path / "all") == b""

    def load_damaged(comm):
        message = '"data/matrix" fails its checksum'
        with checkpoint.Extras() as extras, pytest.raises(sw.Error, match=message):
            checkpoint.load(tmp_path / "all", Job(comm).optimizer, extras)

    run_with_comm(2, load_damaged)
