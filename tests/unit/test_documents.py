import re

import pytest
import typer
from doc_examples import COMMANDS, EXAMPLES, ROOT, needs_the_hub_or_torch, run_examples

from lamina.cli.app import build_app


@pytest.mark.parametrize("page", [page for page in EXAMPLES if not needs_the_hub_or_torch(page)])
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_examples(page).keys() > {"optimizer", "__builtins__"}


@pytest.mark.parametrize("arguments", [line for lines in COMMANDS.values() for line in lines], ids=" ".join)
def test_the_commands_and_their_options_exist(arguments):
    name, *rest = arguments
    command = typer.main.get_command(build_app(arguments)).commands[name]
    assert command.make_context(name, rest).args == []


@pytest.mark.parametrize("page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
