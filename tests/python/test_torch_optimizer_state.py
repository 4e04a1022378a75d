"""An optimizer's state: a rank's own share of it, and all of it in a checkpoint."""

import copy
import io

import pytest
import torch

import rules
import shardwire as sw
import shardwire.torch as swt
from ranks import run_ranks
from rules import OPTIMIZERS, as_list, awkward_loss, of, optim, plain, sharded, train
from unsharded import adamw, assert_same_weights, run, sgd, shard

FUSED = {"adamw": adamw, "sgd": sgd}


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_every_optimizer_resumes_at_another_size_stage_and_ratio(tmp_path):
    """Ranks of both jobs take one batch, so that both sizes have the same reference."""

    def loss(model, _rank, step):
        return awkward_loss(model, 0, step)

    def first():
        for index, make in enumerate(OPTIMIZERS.values()):
            model, optimizers = sharded(make, stage=3, offload_ratio=index % 2)
            train(model, optimizers, range(2), loss)
            swt.save(tmp_path / str(index), model, optimizers)

    def second():
        for index, (name, make) in enumerate(OPTIMIZERS.items()):
            reference = plain(make, world_size=1)
            for step in range(4):
                reference.step(loss, step)
            model, optimizers = sharded(make, stage=1 + index % 3, offload_ratio=0.4)
            train(model, optimizers, [7] * (index % 2), loss)
            swt.load(tmp_path / str(index), model, optimizers)
            train(model, optimizers, range(2, 4), loss)
            rules.assert_same(name, model, reference)

    run(2, first)
    run(3, second)


def test_a_checkpoint_of_another_rule_is_refused_and_changes_nothing(tmp_path):
    class Trust(rules.Rule):
        def update(self, group, p, state):
            state["other"] = 1
            p -= p.grad

    def body():
        model, optimizers = sharded(rules.three_routes)
        train(model, optimizers, [0])
        with pytest.raises(ValueError, match="list of all the optimizers"):
            swt.save(tmp_path, model, optimizers[0])
        swt.save(tmp_path / "three", model, optimizers[::-1])
        model, optimizer = sharded(of(rules.Trust))
        train(model, optimizer, [0])
        swt.save(tmp_path / "trust", model, optimizer)
        for make, folder, reason in (
            (of(Trust), "trust", r"holds the state \['history'\], but Trust keeps \['other'\]"),
            (adamw, "trust", "Trust"),
            (of(optim.Rprop), "three", "weights only"),
        ):
            model, optimizer = sharded(make)
            before = swt.full_state_dict(model)
            with pytest.raises(sw.Error, match=reason):
                swt.load(tmp_path / folder, model, optimizer)
            assert_same_weights(model, before, 0)

    run(2, body)


def test_a_state_dict_resumes_exactly_and_needs_no_other_rank():
    def body():
        chosen = ("nadam", "adagrad", "smooth on whole tensors", "counting", "three routes")
        for index, make in enumerate([*FUSED.values(), *map(OPTIMIZERS.get, chosen)]):
            options = {"dtype": torch.bfloat16, "stage": 3 - index % 3}
            model, optimizers = sharded(make, **options)
            calls = as_list(optimizers)[0]._state.comm.stats
            fresh = through_a_file([each.state_dict() for each in as_list(optimizers)])
            start = swt.full_state_dict(model)
            train(model, optimizers, range(2))
            weights, before = swt.full_state_dict(model), calls()
            saved = through_a_file([each.state_dict() for each in as_list(optimizers)])
            for optimizer in as_list(optimizers):
                optimizer.load_state_dict(optimizer.state_dict())
            assert calls() == before
            train(model, optimizers, range(2, 4))
            expected = swt.master_shards(model)

            other, others = sharded(make, offload_ratio=index % 2, **options)
            train(other, others, [9])
            for values, states, steps in ((weights, saved, range(2, 4)), (start, fresh, range(4))):
                swt.load_weights(other, values)
                for optimizer, state in zip(as_list(others), states, strict=True):
                    optimizer.load_state_dict(state)
                train(other, others, steps)
                torch.testing.assert_close(swt.master_shards(other), expected, rtol=0, atol=0)
        with pytest.warns(UserWarning, match="Load the weights first"):
            others[1].load_state_dict(saved[1])

    run(2, body)


def test_the_ranks_state_dicts_make_up_plain_pytorchs():
    def body(_rank):
        found = {}
        for name, make in (FUSED | {"nadam": OPTIMIZERS["nadam"]}).items():
            reference, (model, optimizer) = plain(make), sharded(make)
            for step in range(2):
                reference.step(awkward_loss, step)
            train(model, optimizer, range(2))
            both = (optimizer.state_dict(), reference.optimizers[0].state_dict())
            assert both[0]["param_groups"] == both[1]["param_groups"]
            found[name] = [
                {
                    (i, key): value.reshape(-1).tolist()
                    for i, entry in each["state"].items()
                    for key, value in entry.items()
                }
                for each in both
            ]
        return found

    results = run_ranks(3, body)
    for name, (_, expected) in results[0].items():
        assert expected
        for place, whole in expected.items():
            shares = [result[name][0].get(place, []) for result in results]
            scalar = place[1] in ("step", "mu_product")
            joined = max(shares) if scalar else [value for share in shares for value in share]
            assert joined == pytest.approx(whole, abs=1e-5)


def test_another_ranks_or_another_layouts_state_is_refused(tmp_path):
    def body(rank):
        for make in (adamw, of(rules.Trust)):
            model, optimizer = sharded(make)
            train(model, optimizer, [0])
            mine = through_a_file(optimizer.state_dict())
            torch.save(mine, tmp_path / str(rank))
            optimizer._state.comm.barrier()
            theirs = torch.load(tmp_path / str(1 - rank), weights_only=True)
            optimizer._state.comm.barrier()
            for target, state, reason in (
                (optimizer, theirs, f"state of rank {1 - rank} of 2, but this is rank {rank}"),
                (optimizer, plain(make).optimizers[0].state_dict(), "not the state dict of a sh"),
                (sharded(make, units=torch.nn.Linear)[1], mine, "another layout"),
                (sharded(sgd)[1], mine, "the state of .*, not of sgd"),
            ):
                with pytest.raises(ValueError, match=reason):
                    target.load_state_dict(state)
        model, optimizer = sharded(adamw)
        train(model, optimizer, [0])
        cut = copy.deepcopy(optimizer.state_dict())
        cut["state"][0]["exp_avg"] = torch.zeros(77)
        with pytest.raises(ValueError, match="'exp_avg' of 'gain' must be this rank's shard"):
            optimizer.load_state_dict(cut)

    run_ranks(2, body)


def test_optimizer_state_shows_its_form_but_no_shard():
    def body():
        model, optimizer = sharded(adamw)
        assert isinstance(optimizer.state, dict)
        assert len(optimizer.state) == 0
        train(model, optimizer, range(2))
        entry = optimizer.state[model.rare]
        assert model.idle not in optimizer.state
        assert (entry["step"], entry["exp_avg"].shape) == (1, (3, 70))
        for each in optimizer.state.values():
            for key, value in each.items():
                each[key] = value.to(model.rare.device)
        for habit in (
            entry["exp_avg"].norm,
            entry["exp_avg_sq"].data.zero_,
            lambda: entry.update(exp_avg=torch.zeros(3, 70)),
        ):
            with pytest.raises(RuntimeError, match=r"state_dict\(\) has this rank's share"):
                habit()

    run(2, body)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_average_of_master_shards_costs_no_gather(dtype):
    def body():
        for stage, ratio in ((1, 0), (2, 1), (3, 0), (3, 0.5)):
            reference = plain(sgd, dtype)
            model, optimizer = sharded(sgd, dtype, stage=stage, offload_ratio=ratio)
            average = swt.master_shards(model)
            expected = copy.deepcopy(reference.masters.state_dict())
            for step in range(3):
                reference.step(awkward_loss, step)
                train(model, optimizer, [step])
                if step == 1:
                    for each in (model, reference.model):
                        with swt.gathered(model, write=True), torch.no_grad():
                            each.pair.fill_(2)
                    reference.masters.pair.data.fill_(2)
                before = optimizer._state.comm.stats()
                for name, values in swt.master_shards(model).items():
                    average[name].lerp_(values, 0.25)
                    expected[name].lerp_(reference.masters.get_parameter(name).detach(), 0.25)
                assert optimizer._state.comm.stats() == before

            trained = swt.master_shards(model)
            swt.load_master_shards(model, average)
            rounded = {name: value.to(dtype) for name, value in expected.items()}
            assert_same_weights(model, rounded, 2e-5 if dtype == torch.float32 else 1e-2)
            swt.load_master_shards(model, trained)
            reference.step(awkward_loss, 3)
            train(model, optimizer, [3])
            rules.assert_same_masters(model, reference)
        with pytest.raises((ValueError, sw.Error), match=r"'pair' has shape \(0,\), not \(2,\)"):
            swt.load_master_shards(model, {"pair": torch.zeros(2)})
        layer, _ = shard(lambda: torch.nn.Linear(16, 16, bias=False))
        with pytest.raises(ValueError, match="several ranks gave the same shards"):
            swt.load_master_shards(layer, {"weight": torch.arange(128.0)})
        with swt.gathered(model), pytest.raises(RuntimeError, match=r"inside gathered\(\)"):
            swt.master_shards(model)

    run(2, body)
