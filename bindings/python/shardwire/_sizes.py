"""What counts as large in a default layout. The PyTorch adapter and `shardwire plan` share it."""

_KEEP_BYTES = 256 << 10  # The library's default.
_SMALLEST_END = 1 << 16


def is_large_block(nbytes: int, keep_bytes: int | None) -> bool:
    """Whether stage 3 releases it, so that every rank has to call it."""
    return nbytes > (_KEEP_BYTES if keep_bytes is None else keep_bytes)


def is_large_end(elements: int, largest_block: int) -> bool:
    """Whether an embedding or a head is worth a gather of its own, beside such a block."""
    return largest_block > 0 and elements >= max(_SMALLEST_END, largest_block // 8)
