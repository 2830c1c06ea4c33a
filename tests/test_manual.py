"""The manual's generated pages are up to date, and its links and commands lead somewhere."""

import ast
import errno
import os
import re
import runpy
import shlex

import click
import pytest
from harness.fetch import ROOT

from agentenv.cli.main import aenv
from agentenv.runtime.endings import Fault, Reason

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
GENERATED = runpy.run_path(ROOT / "scripts" / "generate_reference.py")["PAGES"]
CODE_BLOCK = re.compile(r"^```.*?^```", re.M | re.S)


@pytest.mark.parametrize("name", GENERATED)
def test_a_generated_page_is_what_the_code_gives(name):
    is_current = (ROOT / "docs" / name).read_text() == GENERATED[name]()
    assert is_current, "run .venv/bin/python scripts/generate_reference.py"


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", CODE_BLOCK.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_has_its_target():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", CODE_BLOCK.sub("", page.read_text())):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert linked == {page.name for page in ROOT.glob("docs/*.md")}


def unknown_word(words):
    """Return the first subcommand or flag that `aenv` does not have."""
    command, context = aenv, click.Context(aenv)
    while words and isinstance(command, click.Group) and re.fullmatch("[a-z][a-z-]*", words[0]):
        command = command.get_command(context, word := words.pop(0))
        if not command:
            return word
    flags = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
    # What follows these is another program's command line.
    if command.name in ("exec", "run", "grade", "docker"):
        return None
    given = (word.partition("=")[0] for word in words if word.startswith("--"))
    return next((flag for flag in given if flag not in {*flags, "--help"}), None)


def test_every_command_that_a_page_shows_exists():
    shown = [
        (page.name, line)
        for page in PAGES
        if page.name not in GENERATED
        for line in re.findall(r"(?:^|`|\$\(|\$ )aenv ([^`\n|;&#()'\"\\]+)", page.read_text(), re.M)
    ]
    assert len(shown) > 100
    assert [(name, line) for name, line in shown if unknown_word(shlex.split(line))] == []


def test_each_error_that_troubleshooting_quotes_is_in_the_code():
    texts = [path.read_text() for path in ROOT.glob("scripts/*.sh")]
    for path in (ROOT / "hatch_build.py", *ROOT.glob("src/**/*.py")):
        nodes = ast.walk(ast.parse(path.read_text()))
        texts += [str(node.value) for node in nodes if isinstance(node, ast.Constant)]
    texts += [path.read_text() for path in ROOT.glob("native/envd/*.c")]
    page = (ROOT / "docs" / "troubleshooting.md").read_text()
    symptoms = re.findall(r"^\| (?!`aenv |`journalctl |``)(.*?) \|", page, re.M)
    quoted = [each for cell in symptoms for each in re.findall("`(.*?)`", cell) if " " in each]
    assert len(quoted) > 30
    texts += [f"reason: {reason}, fault: {fault}" for reason in Reason for fault in Fault]
    code = "\n".join([*texts, os.strerror(errno.ENOSPC)])
    missing = [each for each in quoted if each not in code]
    assert not missing, str(missing)
