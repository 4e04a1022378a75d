"""A job written for DeepSpeed. The comparison test runs it as it is, and with one line changed."""

import argparse
import json

import deepspeed
import torch
from torch import nn


def train(config, steps):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)) for _ in range(3)]
    model = nn.Sequential(nn.Sequential(*blocks), nn.LayerNorm(16), nn.Linear(16, 4))
    inputs = torch.randn(800, 16)
    data = torch.utils.data.TensorDataset(inputs, 3 * inputs[:, :4].sin())
    engine, _, loader, scheduler = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), training_data=data, config=config
    )
    record = {"losses": [], "rates": [], "norms": []}
    for x, y in deepspeed.utils.RepeatingLoader(loader):
        loss = nn.functional.mse_loss(engine(x.to(engine.device)), y.to(engine.device))
        engine.backward(loss)
        engine.step()
        loss = loss.detach()
        torch.distributed.all_reduce(loss)
        record["losses"].append(loss.item() / torch.distributed.get_world_size())
        if engine.was_step_applied():
            record["rates"].append(scheduler.get_last_lr()[0])
            record["norms"].append(float(engine.get_global_grad_norm()))
        if engine.global_steps == steps:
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
