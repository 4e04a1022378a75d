"""bitsandbytes keeps settings for single parameters, such as 32-bit state, in a global object."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Sequence
from typing import Any

# The optimizer's attribute that refers to that object.
MANAGER = "mng"


def translate_overrides(
    twin: Any, groups: list[dict[str, Any]], positions: Sequence[tuple[int, int]]
) -> None:
    """Gives a twin a manager of its own, with the overrides of the parameters at `positions`."""
    manager: Any = getattr(twin, MANAGER, None)
    if not hasattr(manager, "index2config"):
        return
    by_module = {id(getattr(m, name)): own for m, name, own in manager.module_weight_config_triple}
    by_id = manager.pid2config | by_module
    own = copy.copy(manager)
    own.pid2config, own.index2config, own.module_weight_config_triple = {}, {}, []
    seen = Counter[int]()
    for group, place in positions:
        parameter = groups[group]["params"][place]
        settings = manager.index2config.get((group, place), {}) | by_id.get(id(parameter), {})
        own.index2config[group, seen[group]] = settings
        seen[group] += 1
    setattr(twin, MANAGER, own)
