"""Readers of single values. Each takes the spellings that people use, or raises ValueError."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

from .document import shown, word

Reader = Callable[[Any], Any]

_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


def is_auto(value: object) -> bool:
    return isinstance(value, str) and word(value) == "auto"


def is_unset(value: object) -> bool:
    return value is None or (isinstance(value, str) and word(value) == "null")


def boolean(value: object) -> bool:
    if (truth := _TRUTH.get(word(str(value)))) is None:
        raise ValueError(f"expected true or false, not {shown(value)}")
    return truth


def number(low: float = 0, high: float = math.inf, *, whole: bool = False) -> Reader:
    kind = "a whole number" if whole else "a number"
    expected = f"{kind} of at least {low}" if high == math.inf else f"{kind} from {low} to {high}"

    def read(value: object) -> float:
        result = math.nan
        if isinstance(value, str | numbers.Real) and not isinstance(value, bool):
            try:
                result = float(word(value) if isinstance(value, str) else value)
            except (ValueError, OverflowError):
                result = math.nan
        if not (math.isfinite(result) and low <= result <= high) or (whole and result % 1):
            raise ValueError(f"expected {expected}, not {shown(value)}")
        return int(result) if whole else result

    return read


def count(low: int = 0, high: float = math.inf) -> Reader:
    return number(low, high, whole=True)


def choice(meanings: Mapping[str, Any]) -> Reader:
    def read(value: object) -> Any:
        name = word(str(value)).removeprefix("torch.")
        if name not in meanings:
            raise ValueError(f"expected one of {', '.join(meanings)}, not {shown(value)}")
        return meanings[name]

    return read


def one_of(*words: str) -> Reader:
    return choice({name: name for name in words})


def betas(value: object) -> tuple[float, ...]:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError(f"expected a list of two numbers, not {shown(value)}")
    pair = tuple(map(number(0, 1), value))
    if 1 in pair:
        raise ValueError(f"each beta must be below 1, not {shown(value)}")
    return pair


def rates(value: object) -> float | list[float]:
    """One learning rate, or one for each parameter group."""
    read = number()
    return [read(item) for item in value] if isinstance(value, list) else float(read(value))


def names(value: object) -> list[str]:
    """One name, or a list of them."""
    items: Any = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, str) for item in items):
        raise ValueError(f"expected a list of names, not {shown(value)}")
    return list(items)


dtype = choice(
    dict.fromkeys(("fp32", "float32", "float"), "float32")
    | dict.fromkeys(("fp16", "float16", "half"), "float16")
    | dict.fromkeys(("bf16", "bfloat16", "bfp16"), "bfloat16")
)
