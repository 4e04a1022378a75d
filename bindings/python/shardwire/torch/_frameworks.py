"""Adds to an error what to use instead, where a stock training framework has caused it."""

from __future__ import annotations

from ._private import frames

_INTEGRATIONS = "shardwire.integrations"
# By the module of the framework's main class. Trainer uses an Accelerator, so it comes first.
_INSTEAD = {
    "transformers.trainer": "transformers.sharded(Trainer)",
    "lightning.pytorch.trainer.trainer": "lightning.ShardwireStrategy",
    "accelerate.accelerator": "accelerate.Accelerator",
}


def framework_advice() -> str:
    """A sentence to append, or nothing."""
    running = {frame.f_globals.get("__name__"): frame for frame in frames()}
    for module, instead in _INSTEAD.items():
        if module in running and (owner := running[module].f_locals.get("self")) is not None:
            kinds = type(getattr(owner, "strategy", owner)).__mro__
            if any(kind.__module__.startswith(_INTEGRATIONS) for kind in kinds):
                break
            return f". This framework needs {_INTEGRATIONS}.{instead}, which calls shard() itself"
    return ""
