"""An estimate of the device memory that a transformer's passes need beside the library's plan."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any

SEQUENCE = 2048
# Of a device, for the CUDA context, NCCL and the gaps in PyTorch's allocator.
_RUNTIME_SHARE = 0.05


@dataclass(frozen=True, kw_only=True)
class Dimensions:
    layers: int
    width: int
    # That of all heads, and that of all the norms of a layer.
    attention: int
    normed: int
    # Of the MLP. With experts: of all that one token goes through.
    inner: int
    # 0 with no head that gives logits for each token.
    vocabulary: int
    # The elements of the largest trained tensor.
    largest_gradient: int
    # The attention heads that keep their scores, as those of fused attention don't.
    unfused_heads: int = 0
    # The bytes that a layer's adapters keep for a token, where they convert their inputs.
    adapter_bytes: int = 0
    # The elements that autocast keeps a 16-bit copy of.
    cast_weights: int = 0
    longest_sequence: int | None = None


@dataclass(frozen=True)
class Load:
    """What the user says of the passes. An `amount` of bytes takes the place of an estimate."""

    batch_size: int | None = None
    sequence_length: int | None = None
    checkpointing: bool = False
    amount: int | None = None

    def estimate(self, model: Dimensions | None, dtype: str, batch: int) -> dict[str, Any] | None:
        if model is None or self.amount is not None:
            return None
        batch = self.batch_size or batch
        length = self.sequence_length or min(SEQUENCE, model.longest_sequence or SEQUENCE)
        element = 4 if dtype == "float32" else 2
        return {
            "bytes": peak(model, element, batch, length, self.checkpointing),
            "batch_size": batch,
            "sequence_length": length,
            "checkpointing": self.checkpointing,
        }

    def room(self, estimate: dict[str, Any] | None, device_memory: int) -> int:
        """What the library must leave free."""
        if self.amount is not None:
            return self.amount
        if estimate is None:
            warnings.warn(
                "activations are estimated only for transformers that read tokens, so half of the"
                " device is left for them; give --activations",
                stacklevel=2,
            )
            return device_memory // 2
        return int(estimate["bytes"] + device_memory * _RUNTIME_SHARE)


def peak(model: Dimensions, element: int, batch: int, length: int, checkpointing: bool) -> int:
    """In bytes, for a micro-batch of `batch` sequences and a type of `element` bytes."""
    # For each token, a layer keeps the inputs of its norms in fp32 and two tensors more for each,
    # queries, keys, values and their result, and four tensors of the MLP.
    layer = 4 * model.normed + element * (2 * model.normed + 4 * model.attention + 4 * model.inner)
    layer += model.adapter_bytes + model.unfused_heads * length * (4 + 2 * element)
    # The logits stay. In fp32, the loss adds their log-probabilities and the gradients of both.
    logits, loss = element * model.vocabulary, 12 * model.vocabulary
    copies = 2 * model.cast_weights
    if checkpointing:
        # After the loss has gone, one layer runs again, and has gradients beside its activations.
        token = model.layers * model.width * element + logits + max(loss, 3 * layer // 2)
        copies //= max(1, model.layers // 2)
    else:
        token = model.layers * layer + logits + loss
    # A tied weight has two gradients until they are added.
    return batch * length * token + 2 * model.largest_gradient * element + copies
