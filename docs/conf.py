"""Sphinx's settings. scripts/docs builds the site."""

import sys
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT / "docs/extensions"), str(ROOT / "bindings/python")]

project = "Shardwire"
release = import_module("shardwire").__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "breathe"]
extensions += ["c_reference", "python_reference", "outside_links"]

myst_heading_anchors = 4
myst_enable_extensions = ["substitution"]
smartquotes_action = "D"  # Dashes only: a quoted word is often a string to type.
highlight_language = "none"

default_role = "code"  # Docstrings use backticks as Markdown does.
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
autodoc_typehints = "none"  # Otherwise overloads take the place of a signature.
napoleon_use_ivar = True
autodoc_mock_imports = ["accelerate", "lightning", "peft", "transformers", "trl"]
add_module_names = False
toc_object_entries_show_parents = "hide"
maximum_signature_line_length = 90

html_theme = "furo"
html_title = f"Shardwire {release}"
html_static_path = ["site.css"]
html_css_files = ["site.css"]
html_copy_source = False
html_show_copyright = False
