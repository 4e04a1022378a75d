"""Finds out whether compiled blocks really run as graphs: torch.compile falls back silently."""

from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
import torch._inductor.config

BACKENDS = ("inductor", "aot_eager")
WARM_UP_STEPS = 2


class WatchedBackend:
    """A back end for torch.compile that hands each graph on to the named one."""

    def __init__(self, name: str) -> None:
        self._compile: Any = torch._dynamo.lookup_backend(name)
        self._steps = 0
        self._graphs_in_step = 0
        self._weights_in_step = 0

    def __call__(
        self, graph: torch.fx.GraphModule, inputs: list[Any], options: dict[str, Any] | None = None
    ) -> Callable[..., Any]:
        weights = sum(isinstance(value, torch.nn.Parameter) for value in inputs)
        with torch._inductor.config.patch(options or {}):
            compiled = self._compile(graph, inputs)
        self._graphs_in_step += 1

        def run(*arguments: Any) -> Any:
            self._weights_in_step += weights
            return compiled(*arguments)

        return run

    def end_step(self, block_weights: int) -> None:
        """Counts weights, since the parts of a block that have none compile even if it doesn't."""
        self._steps += 1
        if self._weights_in_step < block_weights:
            raise RuntimeError(
                f"compiled graphs took {self._weights_in_step} of the blocks' {block_weights}"
                f" weights in step {self._steps}"
            )
        if self._graphs_in_step and self._steps > WARM_UP_STEPS:
            raise RuntimeError(f"step {self._steps} compiled {self._graphs_in_step} graphs anew")
        self._graphs_in_step = self._weights_in_step = 0
