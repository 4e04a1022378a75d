"""The program of docs/tutorials/pytorch.md."""

import argparse
import os

import torch
from torch import nn

import shardwire as sw
import shardwire.torch as swt

parser = argparse.ArgumentParser()
parser.add_argument("--stage", type=int, default=3)
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--checkpoint")
args = parser.parse_args()

torch.manual_seed(0)
model = nn.Sequential(*(nn.Sequential(nn.Linear(500, 500), nn.LayerNorm(500)) for _ in range(8)))
adamw = torch.optim.AdamW(model.parameters(), lr=1e-4)
criterion = nn.MSELoss()
inputs, targets = torch.randn(2, 24, 500)

comm = sw.Communicator.from_env()
model, optimizer = swt.shard(model, adamw, stage=args.stage, comm=comm)

step = 0
if args.checkpoint and os.path.exists(f"{args.checkpoint}/manifest.json"):
    step = swt.load(args.checkpoint, model, optimizer)["step"]

mine = slice(comm.rank, None, comm.world_size)
while step < args.steps:
    loss = criterion(model(inputs[mine]), targets[mine])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    step += 1
    if step % 10 == 0:
        mean = loss.detach()
        comm.all_reduce(mean, "avg")
        if comm.rank == 0:
            print(f"step {step}: loss {mean:.4f}")

if args.checkpoint:
    swt.save(args.checkpoint, model, optimizer, extra={"step": step})
if comm.rank == 0:
    stats = optimizer.stats()
    state, total = stats["state_bytes"], stats["device_bytes"] + stats["gathered_bytes_peak"]
    print(f"state {state / 1e6:.0f} MB, with buffers {total / 1e6:.0f} MB")
