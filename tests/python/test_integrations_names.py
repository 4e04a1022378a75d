"""Pins the integrations' public names, as test_declarations.py does the others."""

import importlib

import surface

PREFIX = "shardwire.integrations."


def test_public_names_stay_as_they_are_and_have_docstrings():
    names = [name for name in surface.public_modules() if name.startswith(PREFIX)]
    surface.check({name: importlib.import_module(name) for name in names}, PREFIX)
