"""Runs the code and the commands of the manual, and checks its import paths and its links."""

import importlib
import pkgutil
import re
import runpy
import shlex
import tempfile
from pathlib import Path

import pytest

from manifoldnn.cli import main
from manifoldnn.cli.parser import build_parser
from tests.geometry.conftest import isolated_registry  # noqa: F401

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
API_PAGES = sorted(ROOT.glob("docs/api/*.md"))
# The blocks of this page are separate files, which tests/geometry/test_tutorial.py runs.
TUTORIAL_PAGE = ROOT / "docs" / "extending.md"

CODE_BLOCK = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
COMMAND_LINE = re.compile(r"(?:python -m )?manifoldnn (.+)")
TORCHRUN_LINE = re.compile(r"torchrun .* -m manifoldnn (.+)")
# On an API page, such a phrase gives the import path of all entries until the next one.
# The second form introduces returned types, which have no public import path.
IMPORT_PHRASE = re.compile(r"Import\s+th(?:ese|is)\s+from\s+`([\w.]+)`|These are not exported")
API_ENTRY = re.compile(r"^::: (\S+)", re.MULTILINE)
PUBLIC_PACKAGES = ["manifoldnn"] + [
    f"manifoldnn.{name}" for name in ("nn", "models", "testing", "data", "tasks", "plot")
]
# The README's commands name the reader's own files. These are their test substitutes.
README_INPUTS = {
    "edges.csv": ["source,target", *(f"n{i},n{(i + 2) % 40}" for i in range(40))],
    "nodes.csv": ["id,age,team", *(f"n{i},{20 + i % 7},{'ab'[i % 2]}" for i in range(40))],
    "taxonomy.csv": ["child,parent", *(f"n{i},n{i // 2}" for i in range(2, 16))],
}


def read_page(page):
    return page.read_text(encoding="utf-8")


def get_relative_path(path):
    return path.relative_to(ROOT).as_posix()


def run_command(arguments):
    argv = shlex.split(arguments, comments=True)
    if argv[0] in ("compare", "train") and "--epochs" not in argv:
        argv += ["--epochs", "3"]  # The default budget is too large for a test.
    assert main(argv) == 0, f"manifoldnn {arguments}"


def parse_command(arguments):
    build_parser().parse_args(shlex.split(arguments, comments=True))


def convert_shell_line(line):
    """Returns the Python statement for a line of a shell block, or "" for another program."""
    if match := COMMAND_LINE.fullmatch(line):
        return f"run_command({match[1]!r})"
    if match := TORCHRUN_LINE.fullmatch(line):  # tests/tasks/test_distributed.py starts processes.
        return f"parse_command({match[1]!r})"
    assert "manifoldnn " not in line, f"This command would not be tested: {line}"
    return ""


def build_script(page):
    """Returns a page's code and commands as one script, with the line numbers of the page."""
    text = read_page(page)
    script = [""] * (text.count("\n") + 1)
    for block in CODE_BLOCK.finditer(text):
        indent, language, code = block.groups()
        if language == "python" and not code.startswith("--8<--"):  # Includes run as examples.
            lines = [line.removeprefix(indent) for line in code.splitlines()]
        elif language in ("sh", "bash", "shell"):
            lines = [
                convert_shell_line(line.strip()) for line in code.replace("\\\n", "").splitlines()
            ]
        else:
            continue
        start = text.count("\n", 0, block.start(3))
        script[start : start + len(lines)] = lines
    return "\n".join(script)


def list_api_entries(page):
    """Returns the documented package, or None, and the full path of each entry on an API page."""
    preamble, *parts = IMPORT_PHRASE.split(read_page(page))
    assert not API_ENTRY.search(preamble), f'{page.name} must start with "Import these from"'
    sections = zip(parts[::2], parts[1::2], strict=True)
    return [(package, path) for package, text in sections for path in API_ENTRY.findall(text)]


@pytest.fixture
def working_directory(tmp_path, monkeypatch, isolated_registry):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page != TUTORIAL_PAGE and build_script(page).strip()],
    ids=get_relative_path,
)
def test_page_code_and_commands_succeed(page, working_directory):
    if "import faiss" in read_page(page):
        pytest.importorskip("faiss")  # The dev extra installs it on Linux only.
    if page.name == "README.md":
        for file_name, rows in README_INPUTS.items():
            Path(file_name).write_text("\n".join(rows), encoding="utf-8")
    script = working_directory / f"page_{page.stem.replace('-', '_')}.py"
    script.write_text(build_script(page), encoding="utf-8")
    initial_globals = {"run_command": run_command, "parse_command": parse_command}
    runpy.run_path(str(script), initial_globals, run_name="__main__")


def test_script_keeps_the_order_and_line_numbers_of_the_page(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```sh\nmake\nmanifoldnn a \\\n  b\n```\n- Text\n  ```python\n  x = 1\n  ```\n"
        "```sh\ntorchrun --nnodes 2 -m manifoldnn c\n```\n"
    )
    statements = {n: line for n, line in enumerate(build_script(page).split("\n"), 1) if line}
    assert statements == {3: "run_command('a   b')", 8: "x = 1", 11: "parse_command('c')"}


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=get_relative_path)
def test_example_prints_finite_numbers(example, working_directory, capsys):
    runpy.run_path(str(example), run_name="__main__")
    output = capsys.readouterr().out
    assert re.search(r"\d", output) and not re.search(r"\b(nan|inf)\b", output)


@pytest.mark.parametrize("page", API_PAGES, ids=get_relative_path)
def test_api_entries_import_from_the_documented_package(page):
    def is_importable(package, path):
        defining_module, _, name = path.rpartition(".")
        exported = getattr(importlib.import_module(package or defining_module), name, None)
        return exported is pkgutil.resolve_name(path)

    entries = list_api_entries(page)
    assert entries and [entry for entry in entries if not is_importable(*entry)] == []


@pytest.mark.parametrize("package", PUBLIC_PACKAGES)
def test_exported_names_are_documented(package):
    documented_names = {
        path.rpartition(".")[2]
        for page in API_PAGES
        for documented_package, path in list_api_entries(page)
        if documented_package == package
    }
    assert set(importlib.import_module(package).__all__) - documented_names == set()


def test_dotted_names_in_the_text_exist():
    def is_resolvable(name):
        try:
            pkgutil.resolve_name(name)
        except ImportError, AttributeError:
            return False
        return True

    entry_point_groups = {"manifoldnn.geometries", "manifoldnn.convs"}
    names = {
        (page.name, name)
        for page in PAGES
        for name in re.findall(r"[` ](manifoldnn(?:\.\w+)+)", CODE_BLOCK.sub("", read_page(page)))
        if name not in entry_point_groups
    }
    assert names and {(page, name) for page, name in names if not is_resolvable(name)} == set()


def test_readme_links_to_existing_files():
    """`mkdocs build --strict` checks the links of the other pages."""
    targets = re.findall(r'(?:\]\(|src=")(?!https:)([^)"#]+)', read_page(ROOT / "README.md"))
    assert targets and [target for target in targets if not (ROOT / target).exists()] == []
