"""The manual keeps up with the code: its messages, its names and its lists of pages and files."""

import ast
import re
from pathlib import Path

import pymc_multilevel as pmm

ROOT = Path(__file__).parents[2]
PACKAGE = Path(pmm.__file__).parent


def read(name):
    return (ROOT / name).read_text("utf-8")


def texts(node):
    """The strings of some code without its docstrings, with … for each value put into them."""
    match node:
        case ast.Expr(ast.Constant()):
            pass
        case ast.Constant(str(text)):
            yield re.sub(r"%[.\d]*[sdrfg]", "…", text)
        case ast.JoinedStr(parts):
            yield "".join(x.value if isinstance(x, ast.Constant) else "…" for x in parts)
        case _:
            for child in ast.iter_child_nodes(node):
                yield from texts(child)


def test_every_quoted_message_is_in_the_source():
    tables = re.findall(
        r"^\| Message \|.*\n.*\n((?:\|.*\n)+)", read("docs/troubleshooting.md"), re.M
    )
    quoted = [row.split("|")[1].strip(" `") for table in tables for row in table.splitlines()]
    modules = [ast.parse(path.read_text("utf-8")) for path in PACKAGE.rglob("*.py")]
    source = "\n".join(text for module in modules for text in texts(module))
    assert len(quoted) > 40
    assert [message for message in quoted if message not in source] == []


def test_the_reference_has_every_public_name_once():
    listed = re.findall(r"^\.\. auto\w+:: (\w+)$", read("docs/api.md"), re.M)
    assert sorted(listed) == sorted(pmm.__all__)


def test_every_name_that_a_page_mentions_exists():
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    names = {name for page in pages for name in re.findall(r"\bpmm\.(\w+)", read(page))}
    assert "Multilevel" in names
    assert names <= set(pmm.__all__)


def test_the_readme_links_every_guide_and_only_what_exists():
    links = {ROOT / link for link in re.findall(r"\]\((docs/[^)#]+)", read("README.md"))}
    assert set(ROOT.glob("docs/*.md")) - links == {ROOT / "docs/index.md"}
    assert [link for link in links if not link.exists()] == []


def test_the_map_has_every_layer_and_only_what_exists():
    paths = set(re.findall(r"`([\w/]+(?:/|\.pyi?))`", read("docs/contributing.md")))
    assert {f"{init.parent.name}/" for init in PACKAGE.glob("*/__init__.py")} <= paths
    assert [x for x in paths if not ((ROOT / x).exists() or (PACKAGE / x).exists())] == []
