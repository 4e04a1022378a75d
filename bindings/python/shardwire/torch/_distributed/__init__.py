"""The back end "shardwire" of torch.distributed."""

import torch


def register() -> None:
    if torch.distributed.is_available():  # Other builds lack the classes that it derives from.
        from .group import NAME, ProcessGroup

        backends = torch.distributed.Backend
        backends.register_backend(NAME, ProcessGroup, devices=["cpu", "cuda"])
