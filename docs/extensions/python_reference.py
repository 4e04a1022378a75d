"""Finds the public Python names and the commands, and offers them to pages as substitutions.

A module is public if it has `__all__`, or if another module's `__all__` names it.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
import io
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from sphinx.application import Sphinx
from sphinx.config import Config
from sphinx.ext.autodoc.mock import mock

PACKAGE = Path(__file__).parents[2] / "bindings/python/shardwire"
# What a module defines goes to the page of the first of these that its name starts with.
PAGES = {
    "shardwire.integrations": "python_integrations",
    "shardwire.dsconfig": "python_deepspeed",
    "shardwire.torch.deepspeed": "python_deepspeed",
    "shardwire.torch": "python_torch",
    "shardwire": "python_bindings",
}


def modules_with_all() -> Iterator[ModuleType]:
    """Outer ones first, so that a name is listed where it is shortest."""
    paths = {
        path.relative_to(PACKAGE.parent).with_suffix("")
        for path in PACKAGE.rglob("*.py")
        if re.search("^__all__", path.read_text(), re.MULTILINE)
    }
    names = [".".join(path.parts).removesuffix(".__init__") for path in paths]
    for name in sorted(names, key=lambda name: (name.count("."), name)):
        if "._" not in name:
            yield importlib.import_module(name)


def public_names(module: ModuleType) -> list[str]:
    own = [
        name
        for name, value in vars(module).items()
        if name[0] != "_" and getattr(value, "__module__", None) == module.__name__
    ]
    return list(getattr(module, "__all__", own))


def entry(path: str, name: str, value: object) -> str:
    if inspect.isclass(value):
        # Members of Shardwire's own bases count, and those of a framework's classes don't.
        others = [base.__name__ for base in value.__mro__ if "shardwire" not in base.__module__]
        options = f"   :members:\n   :undoc-members:\n   :inherited-members: {', '.join(others)}\n"
        return f".. autoclass:: {path}::{name}\n{options}"
    return f".. auto{'function' if callable(value) else 'data'}:: {path}::{name}\n"


def page_of(value: object, module: ModuleType) -> str:
    home = getattr(value, "__module__", "")
    home = home if home.startswith("shardwire.torch.deepspeed") else module.__name__
    return next(page for start, page in PAGES.items() if home.startswith(start))


def sections(path: str, module: ModuleType, seen: set[int]) -> Iterator[tuple[str, str]]:
    """The page and the text of what a module adds to `seen`, and then the modules that it names."""
    sys.modules.setdefault(path, module)  # autodoc imports it under its public name.
    members = {name: getattr(module, name) for name in public_names(module)}
    members = {name: value for name, value in members.items() if id(value) not in seen}
    seen.update(map(id, members.values()))
    entries = defaultdict(list)
    for name, value in members.items():
        if not inspect.ismodule(value):
            entries[page_of(value, module)].append(entry(path, name, value))
    for page, found in entries.items():
        own = page == page_of(None, module)
        found.insert(0, f".. {'automodule' if own else 'currentmodule'}:: {path}\n")
        yield page, "\n".join([f"## {path}", "```{eval-rst}", *found, "```"])
    for name, value in members.items():
        if inspect.ismodule(value):
            yield from sections(f"{path}.{name}", value, seen)


def usage(*command: str) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        importlib.import_module("shardwire.cli").main([*command, "--help"])
    return text.getvalue()


def commands() -> Iterator[str]:
    os.environ.update(COLUMNS="90", NO_COLOR="1")
    yield f"```text\n{usage()}```"
    for command in re.findall(r"^    (\w+)", usage(), re.MULTILINE):
        yield f"## shardwire {command}\n```text\n{usage(command)}```"


def generate(_app: Sphinx, config: Config) -> None:
    pages = defaultdict(list, commands=list(commands()))
    seen: set[int] = set()
    with mock(config.autodoc_mock_imports):
        for module in modules_with_all():
            for page, text in sections(module.__name__, module, seen):
                pages[page].append(text)
    config.myst_substitutions.update({page: "\n\n".join(texts) for page, texts in pages.items()})


def setup(app: Sphinx) -> None:
    app.connect("config-inited", generate)
