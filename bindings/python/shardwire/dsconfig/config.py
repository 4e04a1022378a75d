"""What a DeepSpeed config means, in Shardwire's settings."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from . import auto, document
from .document import ConfigError, ConfigWarning
from .settings import Settings
from .values import count, is_unset

_ZERO = "zero_optimization."
_HPZ = "zero_hpz_partition_size"
_OLD_OFFLOAD_KEYS = {"offload_optimizer": "cpu_offload", "offload_param": "cpu_offload_param"}
_MAX_BYTES = 1 << 56
_MAX_STEPS = (1 << 31) - 1


class Batch(NamedTuple):
    """A config's batch sizes, for some number of ranks."""

    #: The samples in one update, over all ranks.
    train_batch_size: int
    #: The samples in one rank's pass.
    micro_batch_size: int
    #: The passes in one update.
    accumulation_steps: int


class Recipe(NamedTuple):
    """An optimizer or a scheduler: its class's name, and the arguments for it."""

    name: str
    params: dict[str, Any]


@dataclass(frozen=True)
class Config:
    """A checked DeepSpeed config, as read_config() returns it."""

    #: The file's name, for messages.
    origin: str
    #: The config as nested dicts.
    tree: dict[str, Any]
    #: The honoured keys. Read them with get().
    settings: Settings

    def get(self, path: str, default: Any = None) -> Any:
        """The value of an honoured key by its dotted `path`, or `default` if it is not set."""
        return self.settings.values.get(path, default)

    @property
    def stage(self) -> int:
        """The ZeRO stage as written, so it may be 0."""
        return int(self.get(f"{_ZERO}stage", 0))

    @property
    def dtype(self) -> str | None:
        """The parameters' type. None keeps the model's."""
        if self.get("fp16.enabled"):
            return "float16"
        return "bfloat16" if self.get("bf16.enabled") else None

    @property
    def autocast_dtype(self) -> str | None:
        """The type of `torch_autocast`, or None if that is off."""
        enabled = self.get("torch_autocast.enabled")
        return str(self.get("torch_autocast.dtype", "bfloat16")) if enabled else None

    @property
    def clip_norm(self) -> float:
        """The value of `gradient_clipping`, where 0 is off."""
        return float(self.get("gradient_clipping", 1.0))

    @property
    def optimizer(self) -> Recipe | None:
        """The optimizer's name and arguments, with DeepSpeed's defaults, or None."""
        if (name := self.get("optimizer.type")) is None:
            return None
        params = {"weight_decay": 0.0} | self.settings.under("optimizer.params.")
        if name not in ("Adagrad", "Muon"):
            params.setdefault("lr", 1e-3)
        if name not in ("Adam", "AdamW"):
            return Recipe(name, params)
        decoupled = params.pop("adam_w_mode", True) or name == "AdamW"
        pytorchs = params.pop("torch_adam", False)
        if pytorchs and decoupled and self.get("optimizer.params.weight_decay") is None:
            params["weight_decay"] = 0.01  # DeepSpeed leaves it to torch.optim.AdamW.
        if params.pop("bias_correction", True):
            return Recipe("AdamW" if decoupled else "Adam", params)
        for key in ("amsgrad", "maximize"):
            if params.pop(key, False):
                raise ConfigError(
                    f"optimizer.params.{key}: Shardwire lacks it for Adam without bias correction"
                )
        return Recipe("Adam_uncorrected", params | {"adam_w_mode": decoupled})

    @property
    def scheduler(self) -> Recipe | None:
        """The scheduler's name and arguments, or None."""
        if (name := self.get("scheduler.type")) is None:
            return None
        params = self.settings.under("scheduler.params.")
        if "scheduler.params.warmup_max_lr" in self.settings.auto:
            params["warmup_max_lr"] = None  # The optimizer's rate.
        return Recipe(name, params)

    def batch(self, world_size: int) -> Batch:
        """Completes train_batch_size = micro-batch size x accumulation steps x `world_size`."""
        keys = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
        total, micro, steps = map(self.get, ("train_batch_size", *keys))
        given = world_size * (micro or 1) * (steps or 1)
        if total is None:
            return Batch(given, micro or 1, steps or 1)
        if total % given or (micro and steps and total != given):
            factors = [f"{key} {self.get(key)}" for key in keys if self.get(key)]
            raise ConfigError(
                f"{self.origin}: train_batch_size: {total} is not "
                + ("" if micro and steps else "a multiple of ")
                + " x ".join([*factors, f"{world_size} ranks"])
            )
        if micro is None:
            return Batch(total, total // given, steps or 1)
        return Batch(total, micro, steps or total // given)

    def sharding(self, dtype: str, largest_unit: int = 0) -> dict[str, Any]:
        """The config as the keywords that shard() and OptimizerConfig share.

        Args:
            dtype: The name of the parameters' type, since DeepSpeed's sizes count elements.
            largest_unit: The elements of the model's largest unit. A prefetch budget that can't
                hold it is left to the library.
        """
        stage = max(1, self.stage)
        prefetch = self.get(f"{_ZERO}prefetch_bucket_size")
        if prefetch:
            prefetch = min(prefetch, self.get(f"{_ZERO}max_live_parameters", prefetch))
        # DeepSpeed fetches single tensors, and we whole units, padded. A budget that holds none of
        # those would turn prefetch off.
        if prefetch and prefetch < 1.1 * largest_unit:
            prefetch = None
        offload = self._offloads("offload_optimizer")
        shard_size = self.get(f"{_ZERO}mics_shard_size", 0)
        return {
            "stage": stage,
            "clip_norm": self.clip_norm or None,
            "reduce_dtype": self.get("communication_data_type", "auto"),
            "overlap": self.get(f"{_ZERO}overlap_comm", True),
            "bucket_bytes": _bytes(self.get(f"{_ZERO}reduce_bucket_size"), "float32"),
            "prefetch_bytes": _bytes(prefetch, dtype),
            "keep_bytes": _bytes(self.get(f"{_ZERO}param_persistence_threshold"), dtype),
            "offload_ratio": self.get(f"{_ZERO}offload_optimizer.ratio", 1.0) if offload else 0.0,
            "offload_params": self._offloads("offload_param") and stage == 3,
            **({"shard_size": shard_size} if shard_size > 0 else {}),
            **self._disk(),
            **(self._loss_scaling() if "float16" in (dtype, self.autocast_dtype) else {}),
        }

    def _on_nvme(self) -> list[str]:
        """The offload blocks that ask for it. Parameters are offloaded only at stage 3."""
        keys = [*_OLD_OFFLOAD_KEYS][: 2 if self.stage == 3 else 1]
        return [key for key in keys if self.get(f"{_ZERO}{key}.device") == "nvme"]

    def _disk(self) -> dict[str, Any]:
        if not (keys := self._on_nvme()):
            return {}
        settings = {"disk_path": self.get(f"{_ZERO}{keys[0]}.nvme_path")}
        stay = self.stage == 3 and self._offloads("offload_param") and "offload_param" not in keys
        return settings | ({"offload_params": "memory"} if stay else {})

    def _offloads(self, key: str) -> bool:
        return bool(self.get(f"{_ZERO}{key}.device") or self.get(_ZERO + _OLD_OFFLOAD_KEYS[key]))

    def _loss_scaling(self) -> dict[str, Any]:
        fp16 = self.settings.under("fp16.")
        if fp16.get("loss_scale"):
            return {"loss_scale": fp16["loss_scale"], "loss_scale_window": 0}
        return {
            "loss_scale": 2.0 ** fp16.get("initial_scale_power", 16),
            "loss_scale_window": min(fp16.get("loss_scale_window", 1000), _MAX_STEPS),
            "hysteresis": min(max(1, fp16.get("hysteresis", 2)), _MAX_STEPS),
            "consecutive_hysteresis": fp16.get("consecutive_hysteresis", False),
            "min_loss_scale": fp16.get("min_loss_scale", 1.0),
        }

    def _check_nvme(self) -> None:
        paths = {key: self.get(f"{_ZERO}{key}.nvme_path") for key in self._on_nvme()}
        for key, path in paths.items():
            if not (path and isinstance(path, str)):
                raise ConfigError(f'{_ZERO}{key}.nvme_path: the device "nvme" needs a folder')
        if len(set(paths.values())) > 1:
            self.settings.warnings.append(
                f"{_ZERO}offload_param.nvme_path: Shardwire keeps all files in one folder, that of"
                " offload_optimizer"
            )
        if list(paths) == ["offload_param"] and self._offloads("offload_optimizer"):
            self.settings.warnings.append(
                f"{_ZERO}offload_optimizer.device: with parameters on NVMe, Shardwire keeps the"
                " offloaded optimizer state there too"
            )

    def _check_hpz(self) -> None:
        """The key changes no result, but a job that sets it counts on less traffic."""
        if self.stage != 3 or self.get(f"{_ZERO}mics_shard_size", 0) > 0:
            return
        with contextlib.suppress(ValueError):
            if (size := count()(self.tree["zero_optimization"].get(_HPZ, 1))) > 1:
                self.settings.warnings.append(
                    f"{_ZERO}{_HPZ}: it has no effect, so weights are gathered from all ranks. To"
                    f" keep gathers inside groups of {size} ranks, set mics_shard_size (shard_size"
                    " in shard()). Each group then holds the whole state"
                )

    def _check(self) -> None:
        """What no single key shows."""
        if is_unset(self.tree.get("gradient_clipping", 0)):
            raise ConfigError("gradient_clipping: null may mean off or the default; write 0 or 1.0")
        if self.get("fp16.enabled") and self.get("bf16.enabled"):
            raise ConfigError("fp16.enabled, bf16.enabled: only one of them can be true")
        for key, old_key in _OLD_OFFLOAD_KEYS.items():
            device, old = self.get(f"{_ZERO}{key}.device"), self.get(_ZERO + old_key)
            if None not in (device, old) and bool(device) != old:
                raise ConfigError(f"{_ZERO}{old_key}: it disagrees with {key}.device")
        self._check_nvme()
        self._check_hpz()
        if self.get("data_types.param_dtype") not in (None, self.dtype or "float32"):
            raise ConfigError("data_types.param_dtype: it disagrees with the fp16 and bf16 blocks")
        if self.get("fp16.enabled") and not self.get("fp16.loss_scale"):
            for key in ("fp16.loss_scale_window", "fp16.min_loss_scale"):
                if self.get(key) == 0:
                    raise ConfigError(f"{key}: it must be above 0 for a dynamic loss scale")
        if self.optimizer and self.optimizer.name == "Muon" and self.stage and self.clip_norm:
            self.settings.warnings.append(
                "gradient_clipping: Shardwire clips Muon's gradients, where DeepSpeed's ZeRO clips "
                "its orthogonalized updates. So steps are longer here, and a rate that was tuned "
                "there may be too high. With 0, both take the same steps"
            )
        if self.autocast_dtype and self.get("torch_autocast.dtype") is None:
            self.settings.warnings.append(
                "torch_autocast.dtype: it is missing, so Shardwire takes bfloat16. On a GPU,"
                " DeepSpeed takes float16. Name the one that you want"
            )
        total = "scheduler.params.total_num_steps"
        decays = self.get("scheduler.type", "WarmupLR") != "WarmupLR"
        if decays and self.get(total) is None and total not in self.settings.auto:
            raise ConfigError(f"{total}: {self.get('scheduler.type')} needs it")


def takes_muon(name: str, dimensions: int) -> bool:
    """DeepSpeed's choice between Muon and Adam, for a parameter of this name."""
    return dimensions >= 2 and "embed" not in name.lower() and "lm_head" not in name.lower()


def _bytes(elements: int | None, dtype: str) -> int | None:
    """DeepSpeed's sizes count elements."""
    size = 2 if dtype in ("float16", "bfloat16") else 4
    return None if elements is None else min(elements * size, _MAX_BYTES)


def read_config(source: str | os.PathLike[str] | Mapping[str, Any], args: object = None) -> Config:
    """Reads and checks a DeepSpeed config. A bad one raises ConfigError.

    Args:
        source: A file's path, or a dict.
        args: An object, such as parsed arguments, whose attributes give the "auto" values. Those
            that it lacks take their defaults.
    """
    if not isinstance(source, str | os.PathLike | Mapping):
        raise ConfigError(f"a config is a path or a dict, not {type(source).__name__}")
    origin = "the config" if isinstance(source, Mapping) else os.fspath(source)
    try:
        tree = document.load(source)
        auto.fill(tree, args)
        config = Config(origin, tree, Settings(tree))
        config._check()
    except ConfigError as error:
        raise ConfigError(f"{origin}: {error}") from None
    for message in config.settings.warnings:
        warnings.warn(f"{origin}: {message}", ConfigWarning, stacklevel=2)
    return config
