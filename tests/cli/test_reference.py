"""The commands page documents every argument and every JSON key."""

import json
import re
import runpy
from pathlib import Path

import pytest

from manifoldnn.cli import main

DOCS = Path(__file__).parents[2] / "docs"
HOOKS = runpy.run_path(str(DOCS / "hooks.py"))
PAGE = HOOKS["on_page_markdown"]((DOCS / "commands.md").read_text(encoding="utf-8"))
SECTIONS = dict(section.split("\n", 1) for section in PAGE.split("\n## ")[1:])


@pytest.mark.parametrize("name", HOOKS["get_commands"]())
def test_page_lists_each_option_of_the_help(name):
    shared = "".join(SECTIONS[title] for title in ("Common options", "Read options", "Settings"))
    documented = set(re.findall(r"--[\w-]+", SECTIONS[name] + shared))
    usage = HOOKS["get_commands"]()[name].format_usage()
    assert "--plugin" in usage and set(re.findall(r"--[\w-]+", usage)) <= documented


def test_page_lists_exactly_the_json_keys(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for command in (
        "inspect karate",
        "compare karate --seeds 2 --epochs 1 --convs gcn --geometries lorentz",
        "train karate --epochs 1 --out model",
        "predict model karate --out classes.csv",
        "plot model --out curves.svg",
        "embed karate --model model --out points",
        "nearest points 0",
    ):
        assert main([*command.split(), "--json"]) == 0
        table = SECTIONS[command.split()[0]].split("| JSON key |")[1].split("\n\n")[0]
        first_cells = "".join(re.findall(r"^\| (.*?) \|", table, re.MULTILINE))
        assert set(json.loads(capsys.readouterr().out)) == set(re.findall(r"`(\w+)`", first_cells))
