"""Holds a config's tree against the tables of keys."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator
from typing import Any

from .document import ConfigError, shown, word
from .keys import TOP_LEVEL, Block, Lacks, NoEffect, Spelling, Typed
from .values import boolean, is_auto, is_unset


class Settings:
    """The honoured values by dotted path, the paths that say "auto", and what deserves a word."""

    def __init__(self, tree: dict[str, Any]) -> None:
        self.values: dict[str, Any] = {}
        self.auto: set[str] = set()
        self.warnings: list[str] = []
        self._read_block(tree, TOP_LEVEL, "", "")

    def under(self, prefix: str) -> dict[str, Any]:
        items = self.values.items()
        return {key.removeprefix(prefix): value for key, value in items if key.startswith(prefix)}

    def _read_block(self, block: Any, keys: Block, prefix: str, written_prefix: str) -> None:
        """`prefix` is the path in its usual spelling, and `written_prefix` as the file has it."""
        _require_block(block, written_prefix)
        for key, value in block.items():
            written = written_prefix + key
            if key not in keys:
                self._unknown(key, value, keys, written)
                continue
            rule = keys[key]
            name = rule.of if isinstance(rule, Spelling) else key
            try:
                self._read_key(value, keys[name], prefix + name, written)
            except ConfigError:
                raise
            except ValueError as error:
                raise ConfigError(f"{written}: {error}") from None

    def _read_key(self, value: Any, rule: Any, path: str, written: str) -> None:
        if isinstance(rule, NoEffect) or is_unset(value):
            return
        if isinstance(rule, dict | Typed) and word(str(value)) == "none":
            return
        if is_auto(value):
            self.auto.add(path)
        elif isinstance(rule, Lacks):
            if rule.read(value) not in rule.off:
                raise ValueError(f"Shardwire lacks {rule.feature}")
        elif isinstance(rule, Typed):
            self._read_typed(value, rule, path)
        elif isinstance(rule, dict):
            if path == "zero_optimization" and not isinstance(value, dict | list):
                value = {"stage": int(boolean(value))}
            self._read_block(value, rule, f"{path}.", f"{written}.")
        elif self.values.setdefault(path, rule(value)) != rule(value):
            raise ValueError(f"another spelling of this key says {shown(self.values[path])}")

    def _read_typed(self, block: Any, rule: Typed, path: str) -> None:
        _require_block(block, path)
        if not block:
            return
        outer: Block = dict.fromkeys(("type", "params", "legacy_fusion"), NoEffect())
        self._read_block(block, outer, f"{path}.", f"{path}.")
        if is_unset(block.get("type")):
            raise ValueError(f'"type" is missing; it may be {", ".join(rule.types)}')
        name = {name.lower(): name for name in rule.types}.get(word(str(block["type"])))
        if name is None:
            guess = _closest(word(str(block["type"])), rule.types, 0.85)
            raise ConfigError(
                f"{path}.type: Shardwire lacks the {path} {shown(block['type'])}; it has "
                + ", ".join(rule.types)
                + (f'. Did you mean "{guess}"?' if guess else "")
            )
        self.values[f"{path}.type"] = name
        self._read_key(block.get("params"), rule.types[name], f"{path}.params", f"{path}.params")

    def _unknown(self, key: str, value: Any, keys: Block, written: str) -> None:
        homes = [path for path in _paths(TOP_LEVEL, "") if path.endswith(f".{key}")]
        guess = _closest(key, keys, 0.6)
        message = f"{written[:100]}: unknown key"
        if keys is not TOP_LEVEL and key in TOP_LEVEL:
            message += "; it belongs at the top level"
        elif len(homes) == 1 and homes[0] != written:
            message += f'; did you mean "{homes[0]}"?'
        elif guess:
            message += f'; did you mean "{guess}"?'
        if keys is not TOP_LEVEL:
            raise ConfigError(message)
        # Programs keep their own keys at the top level. But to pass over a near miss of a key that
        # matters would change the results.
        near = _closest(key, keys, 0.7 if isinstance(value, dict) else 0.8)
        if near and _may_be_meant(keys[near], key, value):
            raise ConfigError(message)
        self.warnings.append(message.replace("unknown key", "unknown key, which has no effect"))


def _may_be_meant(rule: object, key: str, value: Any) -> bool:
    """Whether a key that resembles one with this rule could be a misspelling that matters."""
    if isinstance(rule, NoEffect) or key.startswith(("eval_", "val_", "valid_", "test_")):
        return False
    return isinstance(value, dict | bool) or not isinstance(rule, dict | Typed)


def _require_block(value: Any, path: str) -> None:
    if not isinstance(value, dict):
        raise ConfigError(f"{path.rstrip('.')}: expected a {{...}} block, not {shown(value)}")


def _closest(name: str, names: Iterable[str], cutoff: float) -> str | None:
    by_lower_case = {known.lower(): known for known in names}
    matches = difflib.get_close_matches(name.lower()[:100], by_lower_case, 1, cutoff)
    return by_lower_case[matches[0]] if matches else None


def _paths(keys: Block, prefix: str) -> Iterator[str]:
    for key, rule in keys.items():
        yield prefix + key
        if isinstance(rule, dict):
            yield from _paths(rule, f"{prefix}{key}.")
        elif isinstance(rule, Typed):
            params = {name: inner for block in rule.types.values() for name, inner in block.items()}
            yield from _paths(params, f"{prefix}{key}.params.")
