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
from types import FunctionType, ModuleType

from sphinx.application import Sphinx
from sphinx.config import Config
from sphinx.ext.autodoc.mock import mock  # type: ignore[attr-defined, unused-ignore]

PACKAGE = Path(__file__).parents[2] / "bindings/python/shardwire"
# What a module defines goes to the page of the first of these that its name starts with.
PAGES = {
    "shardwire.integrations": "python_integrations",
    "shardwire.dsconfig": "python_deepspeed",
    "shardwire.torch.deepspeed": "python_deepspeed",
    "shardwire.torch": "python_torch",
    "shardwire": "python_bindings",
}
ONLY_HOOKS = {"ShardwireStrategy"}  # Classes whose methods only their framework calls.
METHODS = (FunctionType, property)


def public_names(module: ModuleType) -> list[str]:
    own = [
        name
        for name, value in vars(module).items()
        if name[0] != "_" and getattr(value, "__module__", None) == module.__name__
    ]
    return list(getattr(module, "__all__", own))


def with_inner(path: str, module: ModuleType) -> Iterator[tuple[str, ModuleType]]:
    yield path, module
    for name in public_names(module):
        if inspect.ismodule(inner := getattr(module, name)):
            yield from with_inner(f"{path}.{name}", inner)


def public_modules() -> dict[str, ModuleType]:
    """By their shortest names. Outer ones come first, so a function gets its shortest too."""
    found: list[tuple[str, ModuleType]] = []
    for file in PACKAGE.rglob("*.py"):
        name = ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts)
        name = name.removesuffix(".__init__")
        if "._" not in name and re.search("^__all__", file.read_text(), re.MULTILINE):
            found += with_inner(name, importlib.import_module(name))
    found.sort(key=lambda each: (each[0].count("."), each[0] != "shardwire.torch", each[0]))
    modules: dict[str, ModuleType] = {}
    for name, module in found:
        if module not in modules.values():
            modules[name] = module
    return modules


def signature_of(ours: list[type]) -> str:
    """autodoc would take that of a framework's class, or of its mock."""
    for base in ours:
        if "__init__" in vars(base):
            _self, *rest = inspect.signature(vars(base)["__init__"]).parameters.values()
            return str(inspect.Signature([each.replace(annotation=each.empty) for each in rest]))
    return "()"


def entry(path: str, name: str, value: object) -> str:
    if not inspect.isclass(value):
        return f".. auto{'function' if callable(value) else 'data'}:: {path}::{name}\n"
    ours = [base for base in value.__mro__ if base.__module__.startswith("shardwire")]
    others = [base.__name__ for base in value.__mro__ if base not in ours]
    # Fields that the docstring explains, or that a framework's class declares, get no entry.
    fields = re.findall(r"^ +(\w+):", value.__doc__ or "", re.MULTILINE)
    fields += [
        field
        for base in value.__mro__
        if base not in ours
        for field in inspect.get_annotations(base)
    ]
    fields = [field for field in fields if not isinstance(getattr(value, field, None), METHODS)]
    lines = [f".. autoclass:: {path}::{name}{signature_of(ours)}"]
    if name not in ONLY_HOOKS:
        lines += [":members:", ":undoc-members:", f":inherited-members: {', '.join(others)}"]
        lines += [f":exclude-members: {', '.join(fields)}"]
    return "\n   ".join(lines) + "\n"


def page_of(module: ModuleType, name: str = "") -> str:
    layer = importlib.import_module("shardwire.torch.deepspeed")
    home = layer if module.__name__ == "shardwire.torch" and name in layer.__all__ else module
    return next(page for start, page in PAGES.items() if home.__name__.startswith(start))


def sections(path: str, module: ModuleType, seen: dict[int, str]) -> Iterator[tuple[str, str]]:
    """A module's text for each page. `seen` has each object's first name, to which others link."""
    sys.modules.setdefault(path, module)  # autodoc imports it under its public name.
    entries = defaultdict(list, {page_of(module): [f".. automodule:: {path}\n"]})
    again = []
    for name in public_names(module):
        if inspect.ismodule(value := getattr(module, name)):
            continue
        if (first := seen.setdefault(id(value), f"{path}.{name}")) != f"{path}.{name}":
            again.append(f":py:obj:`{name} <{first}>`")
        else:
            entries[page_of(module, name)].append(entry(path, name, value))
    if again:
        entries[page_of(module)].insert(1, f"It also exports {', '.join(again)}.\n")
    for page, found in entries.items():
        yield page, "\n".join([f"## {path}", "```{eval-rst}", *found, "```"])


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
    seen: dict[int, str] = {}
    with mock(config.autodoc_mock_imports):
        for path, module in public_modules().items():
            for page, text in sections(path, module, seen):
                pages[page].append(text)
    config.myst_substitutions.update({page: "\n\n".join(texts) for page, texts in pages.items()})


def setup(app: Sphinx) -> None:
    app.connect("config-inited", generate)
