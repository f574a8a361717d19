import json
import os
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from torch.optim.optimizer import register_optimizer_step_pre_hook

from manifoldnn.cli import main
from manifoldnn.cli.options import SETTING_FIELDS, get_explicit_options
from manifoldnn.cli.parser import build_parser
from manifoldnn.data import load
from manifoldnn.registry import CONVS, GEOMETRIES
from manifoldnn.tasks import Model

DATA = "edges.csv --nodes nodes.csv"
FAST_OPTIONS = "--epochs 20 --hidden 4 --no-search --quiet"
TRAIN = f"train {DATA} --label color {FAST_OPTIONS}"
PLUGIN = Path(__file__).with_name("plugin.py")


def write_graph(node_count):
    colors = ["=red", "blue"] * 18 + [""] * (node_count - 36)
    nodes = [f"n{i},{i % 2 + i / 500:.3f},{color}" for i, color in enumerate(colors)]
    Path("nodes.csv").write_text("\n".join(["id,height,color", *nodes]))
    edges = [f"n{i},n{(i + step) % node_count}" for i in range(node_count) for step in (2, 4)]
    Path("edges.csv").write_text("\n".join(["source,target", *edges]))


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def run_python(*arguments):
    paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    result = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, env=environment
    )
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_graph(40)


@pytest.fixture
def run_cli(capsys):
    """Runs a command. Returns its stdout, or its stderr if `exit_code` is not 0."""

    def run_command(command, exit_code=0):
        try:
            actual_code = main(command.split())
        except SystemExit as system_exit:
            actual_code = system_exit.code
        stdout, stderr = capsys.readouterr()
        assert actual_code == exit_code, stderr
        return stderr if exit_code else stdout

    return run_command


@pytest.mark.parametrize(
    ("command", "expected_text", "unused_modules"),
    [
        ("train --help", "--learn-curvature", {"torch", "numpy", "pandas"}),
        ("inspect edges.csv", "80 (undirected", {"torch", "numba", "sklearn", "matplotlib"}),
    ],
)
def test_command_imports_only_what_it_uses(command, expected_text, unused_modules):
    result = run_python("-X", "importtime", "-m", "manifoldnn", *command.split())
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported and not imported & unused_modules
    assert expected_text in result.stdout


def test_setting_options_are_parsed_by_their_types():
    options = (
        "--conv none --patience none --norm batch --lr 1e-3 --fanout -1 --no-residual "
        "--geometry mixed,lorentz --positive-class 007 --time-limit 5"
    )
    args = build_parser().parse_args(f"train karate --out model {options}".split())
    assert get_explicit_options(args, SETTING_FIELDS) == {
        "conv": None,
        "patience": None,
        "norm": "batch",
        "lr": 0.001,
        "fanout": -1,
        "residual": False,
        "geometry": ["mixed", "lorentz"],
        "positive_class": "007",
        "time_limit": 5.0,
    }


def test_inspect_prints_json_or_text(run_cli):
    statistics = json.loads(run_cli(f"inspect {DATA} --label color --json"))
    expected = {"nodes": 40, "edges": 80, "directed": False, "features": 1, "classes": 2}
    assert {key: statistics[key] for key in expected} == expected
    text = run_cli(f"inspect {DATA} --label color")
    assert "80 (undirected" in text and "blue (18)" in text


def test_column_options_are_passed_to_the_reader(run_cli):
    Path("votes.txt").write_text("3;a;b\n-2;b;c\n")
    columns = "--header vote,p,q --source-column 2 --target-column q --edge-label vote --signed"
    statistics = json.loads(run_cli(f"inspect votes.txt {columns} --json"))
    assert statistics["nodes"] == 3
    assert statistics["edge_class_counts"] == {"negative": 1, "positive": 1}


def test_train_reports_test_size_interval_baselines_and_candidates(run_cli):
    command = f"train {DATA} --label color --epochs 26 --geometry euclidean --hidden 4 --out model"
    text = run_cli(command)
    result = Model.load("model").to_json()
    evaluation = result["evaluation"]
    low, high = evaluation["interval"]
    assert evaluation["test_size"] == 5 and low <= result["scores"]["test"]["accuracy"] <= high
    assert f"on 5 test items (95% interval: {low:.1%} to {high:.1%})" in text
    assert f"majority class {evaluation['baselines']['majority class']:.1%}" in text
    assert ("does not beat" in text) != evaluation["beats_baselines"]
    assert len(result["search"]["candidates"]) > 1
    assert all(candidate["name"] in text for candidate in result["search"]["candidates"])


def test_plugin_is_compared_trained_reloaded_in_a_new_process_and_plotted(run_cli, monkeypatch):
    for registry in (GEOMETRIES, CONVS):
        monkeypatch.setattr(registry, "_entries", dict(registry._entries))
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("warped_plugin.py").write_bytes(PLUGIN.read_bytes())
    plugin = "--plugin warped_plugin.py"
    options = "--seeds 2 --epochs 2 --convs mean --geometries warped,lorentz --plot comparison.png"
    comparison = json.loads(run_cli(f"compare {DATA} --label color {plugin} {options} --json"))
    assert {"warped", "lorentz"} <= {candidate["family"] for candidate in comparison["candidates"]}
    assert Path("comparison.png").read_bytes().startswith(b"\x89PNG")

    options = "--geometry lorentz+sphere,warped --curvature 0.5 --conv mean"
    assert "0.5, 0.5, scale=" in run_cli(f"{TRAIN} {plugin} {options} --out model")
    model = Model.load("model")
    assert list(model.curvatures.values())[-1] == model.geometry.scale.item() != 1

    write_graph(50)
    commands = [
        f"predict model {DATA} --out out.csv",
        f"predict model {DATA} --out out.csv {plugin}",
        f"plot model {DATA} --out points.png {plugin}",
        f"embed {DATA} --model model --out points {plugin}",
        f"nearest points n0 {plugin}",
    ]
    script = f"from manifoldnn.cli import main\nprint([main(c.split()) for c in {commands}])"
    result = run_python("-c", script)
    assert result.stdout.endswith("[1, 0, 0, 0, 0]\n") and "--plugin" in result.stderr
    assert Path("points.png").read_bytes().startswith(b"\x89PNG")
    table, expected = pd.read_csv("out.csv"), model.predict(load("edges.csv", nodes="nodes.csv"))
    assert table["id"].tolist() == [f"n{i}" for i in range(50)]
    assert table["predicted"].tolist() == ["'=red", "blue"] * 25
    assert np.allclose(table["p_blue"], expected["p_blue"], atol=1e-6)


def test_predict_reads_a_file_with_the_options_of_training(run_cli):
    edges = [f"n{i % 7},n{i},{'xy'[i % 2]}" for i in range(7, 40)]
    Path("edges.csv").write_text("\n".join(["source,target,kind", *edges]))
    options = "--source-column 2 --target-column 1 --directed --edge-label kind"
    run_cli(f"train edges.csv {options} {FAST_OPTIONS} --out model")
    run_cli("predict model edges.csv --out out.parquet")
    graph = load("edges.csv", source_column=2, target_column=1, directed=True, edge_label="kind")
    expected = Model.load("model").predict(graph)
    assert set(expected["target"]) == {f"n{i}" for i in range(7)}
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet"), expected)
    pd.testing.assert_frame_equal(Model.load("model").predict("edges.csv"), expected)


@pytest.mark.parametrize(("header", "option"), [("source,target\n", ""), ("p,q\n", "--header yes")])
def test_pairs_keep_their_order_and_repeats(header, option, run_cli):
    run_cli(f"{TRAIN} --epochs 2 --task link --out model")
    pairs = [["n9", "n1"], ["n2", "n3"], ["n9", "n1"], ["n5", "n4"]]
    Path("pairs.csv").write_text(header + "\n".join(map(",".join, pairs)))
    run_cli(f"predict model {DATA} --pairs pairs.csv {option} --out out.csv")
    assert pd.read_csv("out.csv").iloc[:, :2].to_numpy().tolist() == pairs


def test_split_column_and_regression_target(run_cli):
    parts = ["train", "train", "val", "test"] * 10
    nodes = pd.read_csv("nodes.csv").assign(age=[None, *range(21, 60)], fold=parts)
    nodes.to_csv("nodes.csv", index=False)
    options = "--label age --target-type regression --split-column fold"
    assert "rmse" in run_cli(f"train {DATA} {options} {FAST_OPTIONS} --out model")
    run_cli(f"predict model {DATA} --out out.csv")
    table = pd.read_csv("out.csv")
    assert table["split"][1:].tolist() == parts[1:]
    assert table["label"][1:].tolist() == list(range(21, 60))
    assert table.loc[0, ["label", "split"]].isna().all()
    assert table["predicted"].between(10, 70).all()
    run_cli(f"plot model {DATA} --out points.png")


def test_plot_draws_the_embedding_or_the_curves(run_cli):
    run_cli(f"{TRAIN} --geometry lorentz --out model")
    run_cli(f"plot model {DATA} --out disk.svg")
    run_cli("plot model --out curves.svg")
    disk = Path("disk.svg").read_text(encoding="utf-8")
    assert "Poincaré disk" in disk and "blue" in disk and "training" in disk
    assert "validation" in Path("curves.svg").read_text(encoding="utf-8")


def test_options_override_a_settings_file(run_cli):
    Path("run.json").write_text('{"conv": "gcn", "hidden": 64, "residual": true}')
    stdout = run_cli(f"{TRAIN} --settings run.json --geometry mixed,lorentz --out model --json")
    expected = {"conv": "gcn", "hidden": 4, "residual": True, "geometry": ["mixed", "lorentz"]}
    settings = json.loads(stdout)["settings"]
    assert {name: settings[name] for name in expected} == expected


def test_sigterm_saves_the_best_model(run_cli):
    steps = count(1)

    def terminate_in_fourth_step(*_):
        if next(steps) == 4:
            signal.raise_signal(signal.SIGTERM)

    with register_optimizer_step_pre_hook(terminate_in_fourth_step):
        assert "It is in model" in run_cli(f"{TRAIN} --out model", exit_code=130)
    assert len(Model.load("model").history.train_loss) == 3


@pytest.mark.parametrize(
    ("command", "exit_code", "message"),
    [
        ("train karate", 2, "--out"),
        ("compare --seeds many", 2, "invalid int"),
        ("train karate --out model --hidden 1.5", 2, "invalid int"),
        ("inspect absent.csv", 1, "absent.csv"),
        ("inspect edges.csv --plugin absent.py", 1, "absent.py"),
        ("train karate --out model --epochs 0", 1, "epochs must be"),
        ("train karate --out model --hidden 10000000", 1, "GB"),
        ("train karate --out model --geometry klein", 1, "--plugin"),
        ("train karate --out model --task edge", 1, "edge labels"),
        ("train karate --out model --settings edges.csv", 1, "not JSON"),
        ("train karate --out edges.csv", 1, "--force"),
        ("train karate --out absent/model", 1, "no directory"),
        ("train edges.csv --out edges.csv --force", 1, "an input"),
        ("predict edges.csv karate --out out.csv", 1, "not a saved model"),
        ("predict absent karate --out out.csv", 1, "no model file"),
        ("plot absent karate --out figure.doc", 1, ".png"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_nothing(run_cli, command, exit_code, message):
    content = read_files()
    (line,) = run_cli(f"{command} --quiet", exit_code).splitlines()
    assert line.startswith("manifoldnn: error: ") and message in line
    assert read_files() == content


def test_files_read_from_a_directory_are_never_replaced(run_cli):
    run_cli(f"{TRAIN} --epochs 1 --out model")
    for directory in ("tables", "arrays"):
        Path(directory).mkdir()
    for name in ("nodes.csv", "edges.csv"):
        Path(name).rename(f"tables/{name}")
    np.save("arrays/edge_index.npy", np.array([[0, 1], [1, 2]]))
    content = read_files()
    for command in (
        "predict model tables --out tables/nodes.csv",
        "predict model tables --out tables/../tables/edges.csv",
        "predict model tables --out model",
        "train arrays --out arrays/edge_index.npy",
    ):
        assert "is an input" in run_cli(f"{command} --force", exit_code=1)
    assert read_files() == content


@pytest.mark.parametrize(
    ("name", "task", "row_count"),
    [
        ("airport", "node", 3188),
        ("texas", "link", 1830),
        ("bitcoin-otc", "edge", 35592),
        ("mutag", "graph", 188),
    ],
)
def test_real_data_from_training_to_predictions(run_cli, data_root, name, task, row_count):
    run_cli(f"train {name} --task {task} --epochs 2 --no-search --out model")
    run_cli(f"predict model {name} --out out.csv")
    assert len(pd.read_csv("out.csv")) == row_count


def test_sampled_training_and_layerwise_prediction(run_cli):
    run_cli(f"{TRAIN} --epochs 2 --batch-size 8 --fanout 2 --resume --out model")
    settings = Model.load("model").settings
    assert (settings.batch_size, settings.fanout) == (8, 2)
    run_cli(f"predict model {DATA} --out all.csv")
    run_cli(f"predict model {DATA} --batch-size 7 --out blocks.csv")
    pd.testing.assert_frame_equal(pd.read_csv("blocks.csv"), pd.read_csv("all.csv"), atol=1e-5)


def test_only_train_runs_in_several_processes(run_cli, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "Only train" in run_cli("inspect karate", exit_code=1)
