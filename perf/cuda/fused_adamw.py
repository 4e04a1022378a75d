"""Prints the milliseconds of PyTorch's fused AdamW on kernel_perf's row adamw_200_tensors.

Usage: fused_adamw.py ELEMENTS [DEVICE]
"""

import statistics
import sys
import time

import torch

TENSORS = 200
STEPS = 10
ROUNDS = 7


def milliseconds(elements: int, device: str) -> float:
    weights = [torch.rand(elements // TENSORS, device=device) for _ in range(TENSORS)]
    for weight in weights:
        weight.grad = torch.rand_like(weight)
    optimizer = torch.optim.AdamW(weights, fused=True)

    def run() -> float:
        start = time.perf_counter()
        for _ in range(STEPS):
            optimizer.step()
        weights[-1][0].item()  # Waits for the device.
        return (time.perf_counter() - start) * 1e3 / STEPS

    run()
    return statistics.median(run() for _ in range(ROUNDS))


if __name__ == "__main__":
    chosen = sys.argv[2] if len(sys.argv) > 2 else "cuda"
    print(f"{milliseconds(int(float(sys.argv[1])), chosen):.3f}")
