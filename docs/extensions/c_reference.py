"""Runs Doxygen on the public headers, and offers all that they declare as `{{ c_reference }}`."""

from __future__ import annotations

import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from sphinx.application import Sphinx
from sphinx.config import Config

HEADERS = Path(__file__).parents[2] / "include/shardwire"
DOXYFILE = """
INPUT = include
QUIET = YES
WARN_AS_ERROR = YES
EXTRACT_ALL = YES
OPTIMIZE_OUTPUT_FOR_C = YES
TYPEDEF_HIDES_STRUCT = YES
MACRO_EXPANSION = YES
PREDEFINED = SW_API= SW_BEGIN_DECLS= SW_END_DECLS=
GENERATE_HTML = NO
GENERATE_LATEX = NO
GENERATE_XML = YES
XML_PROGRAMLISTING = NO
"""
COMMENT = re.compile(r"/\*.*?\*/", re.DOTALL)
NAME = re.compile(r"(?<![`\"])\b(?:sw|SW)_\w+\b(?![`(.]\w|[`(])")


def depth(header: str) -> int:
    """The longest chain of includes, so that a header comes after those that it builds on."""
    includes = re.findall(r"<shardwire/(.+)>", (HEADERS / header).read_text())
    return max((depth(include) + 1 for include in includes), default=0)


def for_doxygen(header: str, names: set[str]) -> str:
    """Names in comments become links, the first comment describes the file, and constants take the
    name of their integer type."""

    def link(name: re.Match[str]) -> str:
        return f"#{name[0]}" if name[0] in names else name[0]

    header = COMMENT.sub(lambda comment: NAME.sub(link, comment[0]), header)
    header = header.replace("/**", "/** @file\n *", 1)
    header = re.sub(r"^#define (SHARDWIRE_\w+_H|SW_API|SW_\w+_DECLS)\b.*", "", header, flags=re.M)
    return re.sub(r"^typedef int32_t (\w+);\nenum {", r"enum \1 {", header, flags=re.M)


def declarations(xml: Path, header: str) -> Iterator[tuple[int, str, str]]:
    """The line, kind and name of each."""
    file = ElementTree.parse(xml / f"{header.replace('_', '__').replace('.', '_8')}.xml")
    structs = [
        ElementTree.parse(xml / f"{each.get('refid')}.xml") for each in file.iter("innerclass")
    ]
    for node in [*file.iter("memberdef"), *(struct.getroot()[0] for struct in structs)]:
        line = int(node.findall("location")[0].attrib["line"])
        name = node.findtext("name") or node.findtext("compoundname") or "@"
        if name.startswith("@"):  # An enumeration with no name.
            for value in node.iter("enumvalue"):
                yield line, "enumvalue", str(value.findtext("name"))
        else:
            yield line, node.attrib["kind"], name


def section(xml: Path, header: str) -> Iterator[str]:
    yield f"## {header}"
    yield f"```{{doxygenfile}} {header}\n:sections: detaileddescription\n```"
    for _, kind, name in sorted(declarations(xml, header), key=lambda each: each[0]):
        members = ":members:\n:undoc-members:\n" if kind == "struct" else ""
        yield f"```{{doxygen{kind}}} {name}\n{members}```"


def generate(app: Sphinx, config: Config) -> None:
    work = app.doctreedir / "doxygen"
    shutil.rmtree(work, ignore_errors=True)
    (work / "include").mkdir(parents=True)
    texts = {path.name: path.read_text() for path in HEADERS.glob("*.h")}
    del texts["shardwire.h"]  # It only includes the others.
    names = set(re.findall(r"\w+", COMMENT.sub("", "".join(texts.values()))))
    for header, text in texts.items():
        (work / "include" / header).write_text(for_doxygen(text, names))
    subprocess.run(["doxygen", "-"], input=DOXYFILE, text=True, cwd=work, check=True)
    for file in work.glob("xml/*.xml"):
        # Breathe puts a callback's name after its type, which newer Doxygens end with "(*)".
        callback = r"\(\*\)(</type>.*?<argsstring>)"
        file.write_text(re.sub(callback, r"(*\1)", file.read_text(), flags=re.DOTALL))

    config.breathe_projects = {"shardwire": str(work / "xml")}
    config.breathe_default_project = "shardwire"
    config.breathe_domain_by_extension = {"h": "c"}
    config.breathe_show_define_initializer = True
    config.breathe_show_enumvalue_initializer = True
    config.breathe_show_include = False
    headers = sorted(texts, key=lambda header: (depth(header), header))
    blocks = [" | ".join(f"[{header}](#{header.replace('.', '')})" for header in headers)]
    blocks += [block for header in headers for block in section(work / "xml", header)]
    config.myst_substitutions["c_reference"] = "\n\n".join(blocks)


def setup(app: Sphinx) -> None:
    app.connect("config-inited", generate)
