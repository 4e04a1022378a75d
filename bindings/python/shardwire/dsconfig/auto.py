"""What "auto" finds in the caller's arguments, by the names that Transformers gives them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

from .values import is_auto

_ARGUMENT_NAMES = {
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
    "fp16.enabled": "fp16",
    "bf16.enabled": "bf16",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_max_lr": "learning_rate",
}


def _argument(args: object, *names: str, default: Any = None) -> Any:
    values = (args.get(n) if isinstance(args, Mapping) else getattr(args, n, None) for n in names)
    return next((value for value in values if value is not None), default)


def fill(block: dict[str, Any], args: object, prefix: str = "") -> None:
    """All but the lengths of a schedule, which may depend on the data and the ranks."""
    for key, value in block.items():
        path = prefix + key
        if isinstance(value, dict):
            fill(value, args, f"{path.replace('bfloat16', 'bf16')}.")
        elif not is_auto(value):
            continue
        elif path == "optimizer.params.betas":
            defaults = {"adam_beta1": 0.9, "adam_beta2": 0.999}
            block[key] = [_argument(args, name, default=beta) for name, beta in defaults.items()]
        elif path in _ARGUMENT_NAMES:
            block[key] = _argument(args, _ARGUMENT_NAMES[path], default=value)


def disagreements(values: Mapping[str, Any], args: object) -> Iterator[str]:
    """Where a config's values, by dotted path, are not those that "auto" would have found."""
    names = _ARGUMENT_NAMES | {"optimizer.params.betas": "adam_beta1, adam_beta2"}
    for path, name in names.items():
        theirs = [_argument(args, each) for each in name.split(", ")]
        ours = values.get(path, theirs)
        if (list(ours) if isinstance(ours, list | tuple) else [ours]) != theirs:
            yield f"{path} is {ours}, but {name} is {', '.join(map(str, theirs))}"


def total_steps(args: object, steps_per_epoch: float | None) -> int | None:
    """The updates of the whole run, if the arguments tell."""
    steps = _argument(args, "max_steps", "max_train_steps", default=0)
    if steps > 0:  # Transformers leaves it at -1.
        return int(steps)
    epochs = _argument(args, "num_train_epochs", "num_epochs", "epochs")
    return math.ceil(epochs * steps_per_epoch) if epochs and steps_per_epoch else None


def warmup_steps(args: object, total: int | None) -> int | None:
    """Arguments give a number of updates, or a share of the run."""
    steps = _argument(args, "warmup_steps", "num_warmup_steps")
    share = steps or _argument(args, "warmup_ratio", default=steps)
    if not share or (steps and steps >= 1):
        return None if share is None else int(share)
    if total is None:
        raise ValueError(f"warmup_num_steps is {share} of a run whose length is not known")
    return math.ceil(float(share) * total)
