#!/usr/bin/env python3
"""Times norm, clip, AdamW and the bf16 copy on the CPU: Shardwire's step beside PyTorch's fused
AdamW and, if it is installed, DeepSpeed's CPUAdam. All start alike, and must end alike."""

import argparse
import importlib
import importlib.util
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

import shardwire as sw

RATE, DECAY, CLIP = 1e-3, 0.01, 1.0


class Contender(NamedTuple):
    backward: Callable[[], object]  # Not timed.
    step: Callable[[], object]
    first_master: Callable[[], torch.Tensor]


def shardwire_step(
    comm: sw.Communicator, weight: torch.Tensor, gradient: torch.Tensor, tensors: int
) -> Contender:
    model = sw.Model()
    for i in range(tensors):
        model.add_tensor(model.add_unit(f"block{i}"), f"weight{i}", len(weight), "bfloat16")
    optimizer = sw.Optimizer(comm, model, sw.OptimizerConfig(stage=2, clip_norm=CLIP))
    optimizer.set_group(0, sw.GroupSettings(lr=RATE, weight_decay=DECAY))
    for i in range(tensors):
        optimizer.partition.write(i, weight)

    def backward() -> None:
        optimizer.begin_pass("backward")
        for i in range(tensors):
            optimizer.add_gradient(i, gradient)
        optimizer.end_pass()

    return Contender(
        backward, optimizer.step, lambda: torch.as_tensor(optimizer.read_state(0, "master"))
    )


def peer_step(name: str, weight: torch.Tensor, gradient: torch.Tensor, tensors: int) -> Contender:
    masters = [weight.float() for _ in range(tensors)]
    copies = [weight.clone() for _ in range(tensors)]
    gradients = [gradient.clone() for _ in range(tensors)]
    for master, own in zip(masters, gradients, strict=True):
        master.grad = own
    if name == "DeepSpeed CPUAdam":
        adam = importlib.import_module("deepspeed.ops.adam")
        optimizer = adam.DeepSpeedCPUAdam(masters, lr=RATE, weight_decay=DECAY)
    else:
        optimizer = torch.optim.AdamW(masters, lr=RATE, weight_decay=DECAY, fused=True)

    def step() -> None:
        if name.endswith("grad_scale"):
            # The fused kernel divides by AMP's scale, which can carry the clip and save a pass.
            norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
            optimizer.grad_scale = ((norm + 1e-6) / CLIP).clamp(min=1)
        else:
            torch.nn.utils.clip_grad_norm_(masters, CLIP, foreach=True)
        optimizer.step()
        for copy, master in zip(copies, masters, strict=True):
            copy.copy_(master)

    return Contender(lambda: [own.copy_(gradient) for own in gradients], step, lambda: masters[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--elements", type=float, default=5e7)
    parser.add_argument("--tensors", type=int, default=25)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    if not (args.elements >= args.tensors and min(args.tensors, args.threads, args.rounds) >= 1):
        parser.error("every count must be positive, with at least one element a tensor")
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    count = int(args.elements) // args.tensors
    inputs = torch.randn(count).bfloat16(), torch.rand(count) + 0.1, args.tensors
    peers = ["PyTorch fused AdamW", "PyTorch fused AdamW, grad_scale"]
    if importlib.util.find_spec("deepspeed"):
        peers.append("DeepSpeed CPUAdam")

    with sw.Communicator(0, 1, threads=args.threads) as comm:
        contenders = {"Shardwire": shardwire_step(comm, *inputs)}
        contenders |= {name: peer_step(name, *inputs) for name in peers}
        times: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(args.rounds + 1):
            for name, contender in contenders.items():
                contender.backward()
                start = time.perf_counter_ns()
                contender.step()
                times[name].append((time.perf_counter_ns() - start) / (count * args.tensors))
        for contender in contenders.values():
            torch.testing.assert_close(
                contender.first_master(), contenders["Shardwire"].first_master()
            )

    print(f"# {count * args.tensors} elements, threads {args.threads}, PyTorch {torch.__version__}")
    print("| | ns per element | range | over Shardwire |\n|---|---|---|---|")
    ours = statistics.median(times["Shardwire"][1:])
    for name, (_, *taken) in times.items():
        median = statistics.median(taken)
        spread = f"{min(taken):.2f}-{max(taken):.2f}"
        print(f"| {name} | {median:.2f} | {spread} | {median / ours:.2f}x |")


if __name__ == "__main__":
    main()
