import json
import shlex
from pathlib import Path

import pandas as pd
import pytest

from manifoldnn import tasks
from manifoldnn.cli import embed, main
from manifoldnn.data import load

PAIRS = [("dog", "mammal"), ("cat", "mammal"), ("mammal", "animal"), ("bird", "animal")]


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(PAIRS, columns=["child", "parent"]).to_csv("taxonomy.csv", index=False)

    def run(command, expected_code=0):
        code = main([*shlex.split(command), "--quiet"])
        output = capsys.readouterr()
        assert code == expected_code, output.err
        return output.err if code else output.out

    return run


@pytest.mark.parametrize(
    "content",
    [
        "child,parent\ndog,mammal\ncat,mammal\nmammal,animal\nbird,animal\n",
        "parent,child\nmammal,dog\nmammal,cat\nanimal,mammal\nanimal,bird\n",
        "employee,manager\nanimal,\ndog,mammal\ncat,mammal\nmammal,animal\nbird,animal\n",
        "dog\tmammal\ncat\tmammal\nmammal\tanimal\nbird\tanimal\n",
    ],
)
def test_nearest_nodes_of_an_embedded_file_are_the_ancestors(run_command, content):
    Path("edges.csv").write_text(content)
    summary = json.loads(run_command("embed edges.csv --epochs 4 --out points --json"))
    assert summary["scores"] == {"map": 1, "mean_rank": 1, "scored_nodes": 4}
    saved = tasks.NodeEmbeddings.load("points")
    assert {tuple(edge) for edge in saved.ids[saved.edge_index.T]} == set(PAIRS)
    neighbors = json.loads(run_command("nearest points dog --top 2 --json"))["neighbors"]
    assert {row["neighbor"] for row in neighbors} == {"mammal", "animal"}
    assert run_command("nearest points bird").splitlines()[1].split()[:2] == ["bird", "animal"]


def test_several_geometries_are_a_product_and_the_suffix_selects_a_table(run_command):
    output = run_command(
        "embed taxonomy.csv --objective distance --geometry lorentz,sphere --dim 4 --epochs 1 "
        "--out points.csv --plot points.svg --center dog"
    )
    assert "Product(Lorentz" in output and "distortion" in output
    assert pd.read_csv("points.csv").shape == (5, 7)
    assert "dog" in Path("points.svg").read_text(encoding="utf-8")


def test_model_points_are_saved_with_their_ids(run_command):
    graph = load("karate")
    model = tasks.train(graph, conv="gcn", geometry="lorentz", epochs=2, progress=False)
    model.save("model")
    run_command("embed karate --model model --out points")
    saved = tasks.NodeEmbeddings.load("points")
    assert saved.points.equal(model.embed(graph)) and list(saved.ids) == list(graph.ids)


def test_demo_scores_higher_than_euclidean_space(run_command, monkeypatch):
    monkeypatch.setattr(embed, "_DEMO_NODE_COUNT", 100)
    scores = json.loads(run_command("embed --dim 3 --epochs 4 --json --plot tree.png"))["scores"]
    assert scores["map"] > scores["flat_map"] + 0.2
    assert Path("tree.png").read_bytes().startswith(b"\x89PNG")


def test_interrupt_saves_the_embedding_but_replaces_no_file(run_command, monkeypatch):
    def raise_interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr("manifoldnn.tasks.embedding.training._optimize", raise_interrupt)
    assert "is in points" in run_command("embed taxonomy.csv --out points", 130)
    assert "unchanged" in run_command("embed taxonomy.csv --dim 3 --out points --force", 130)
    assert tasks.NodeEmbeddings.load("points").points.shape == (5, 11)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("embed taxonomy.csv", "--out"),
        ("embed taxonomy.csv --out taxonomy.csv --force", "input"),
        ("embed taxonomy.csv --out a.png --plot a.png", "different files"),
        ("embed taxonomy.csv --out points --plot a.png --center unknown", "'unknown'"),
        ("embed taxonomy.csv --out points --model model --dim 3", "--dim"),
        ("embed karate --out points", "objective='distance'"),
        ("nearest absent dog", "no embeddings file"),
    ],
)
def test_invalid_input_is_named_and_nothing_is_written(run_command, command, message):
    assert message in run_command(command, 1)
    assert [path.name for path in Path().iterdir()] == ["taxonomy.csv"]
