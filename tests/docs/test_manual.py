"""The manual agrees with the code, and its links resolve."""

import re
from urllib.parse import unquote

import pytest
import typer

from docs import generate
from duplex_server.cli import commands
from tests.serving import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("assets/*.md"), *ROOT.glob("docs/**/*.md")])
REFERENCE = {path.name: path.read_text() for path in sorted(generate.REFERENCE.glob("*.md"))}


def prose(path):
    return re.sub(r"^```.*?^```", "", path.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(path):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(path), re.MULTILINE)
    names = [re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings]
    return {f"{name}-{repeats}" if (repeats := names[:at].count(name)) else name for at, name in enumerate(names)}


@pytest.mark.parametrize("name", [name for name, page in REFERENCE.items() if "<!-- generated" in page])
def test_the_committed_reference_is_what_the_code_generates(name):
    assert REFERENCE[name] == generate.regenerated(REFERENCE[name]), "Run `make docs`."
    assert generate.UNDESCRIBED not in REFERENCE[name], "Describe the new row."


def test_each_generated_table_is_on_one_page():
    assert sorted(re.findall(r"<!-- generated: (.+?) -->", "".join(REFERENCE.values()))) == sorted(generate.TABLES)


def test_regenerating_keeps_a_meaning_drops_a_stale_row_and_marks_a_new_one():
    page = "<!-- generated: turn settings -->\n| `barge_in` | old | Mine |\n| `gone` | Stale |\n<!-- end -->"
    rows = generate.regenerated(page)
    assert "| `barge_in` | boolean | `true` | Mine |" in rows
    assert f"| `language` | string |  | {generate.UNDESCRIBED} |" in rows
    assert "gone" not in rows


def test_every_flag_of_every_command_is_listed_and_names_its_variable_by_the_rule():
    for command in typer.main.get_command(commands.app).commands.values():
        for option in command.params:
            if option.opts[0].startswith("--"):
                assert f"\n| `{option.opts[0]}` " in REFERENCE["flags.md"]
                assert option.envvar == "DUPLEX_" + option.opts[0][2:].upper().replace("-", "_")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_and_anchor_resolves(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+://)([^)\s]+)\)", prose(page)):
        file, _, anchor = unquote(link).partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_every_page_is_linked_from_the_readme():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in ROOT.glob("docs/**/*.md") if f"]({page.relative_to(ROOT)})" not in readme] == []
