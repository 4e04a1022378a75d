"""A job written for DeepSpeed. The comparison test runs it as it is, and with one line changed."""

import argparse
import json

import deepspeed
import torch
from torch import nn


def gathered(parameter):
    statuses = deepspeed.runtime.zero.partition_parameters.ZeroParamStatus
    lacking = hasattr(parameter, "ds_id") and parameter.ds_status == statuses.NOT_AVAILABLE
    with deepspeed.zero.GatheredParameters([parameter], enabled=lacking):
        return parameter.data.cpu()


def train(config, steps):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)) for _ in range(3)]
    model = nn.Sequential(nn.Sequential(*blocks), nn.LayerNorm(16), nn.Linear(16, 4))
    inputs = torch.randn(800, 16)
    data = torch.utils.data.TensorDataset(inputs, 3 * inputs[:, :4].sin())
    engine, _, loader, scheduler = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), training_data=data, config=config
    )
    record = {"losses": [], "rates": [], "norms": [], "whole": {}}
    whole, watched, kind = record["whole"], blocks[1][0].weight, config["optimizer"]["type"]
    for x, y in deepspeed.utils.RepeatingLoader(loader):
        loss = nn.functional.mse_loss(engine(x.to(engine.device)), y.to(engine.device))
        engine.backward(loss)
        if engine.is_gradient_accumulation_boundary() and kind != "Muon":
            whole["gradient"] = deepspeed.utils.safe_get_full_grad(watched).tolist()
        engine.step()
        loss = loss.detach()
        torch.distributed.all_reduce(loss)
        record["losses"].append(loss.item() / torch.distributed.get_world_size())
        if engine.was_step_applied():
            record["rates"].append(scheduler.get_last_lr()[0])
            record["norms"].append(float(engine.get_global_grad_norm()))
        if engine.global_steps == steps:
            whole["master"] = deepspeed.utils.safe_get_full_fp32_param(watched).tolist()
            if kind == "Adam":
                moment = deepspeed.utils.safe_get_full_optimizer_state(watched, "exp_avg")
                whole["moment"] = moment.tolist()
            whole["gathered"] = gathered(watched).tolist()
            engine.tput_timer.update_epoch_count()
            engine.empty_partition_cache()
            engine.destroy()
            return record
    raise AssertionError("the loader has ended")


def main():
    parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
    parser.add_argument("configs")
    parser.add_argument("out")
    args = parser.parse_args()
    deepspeed.init_distributed(dist_backend="gloo")
    with open(args.configs) as file:
        records = [train(config, steps=30) for config in json.load(file)]
    if deepspeed.comm.get_rank() == 0:
        with open(args.out, "w") as file:
            json.dump(records, file)


if __name__ == "__main__":
    main()
