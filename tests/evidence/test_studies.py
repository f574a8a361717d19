"""The accuracy studies, on data that needs no download."""

import numpy as np
import pytest

from benchmarks.evidence import __main__ as command
from benchmarks.evidence import synthetic
from benchmarks.evidence.records import Records


@pytest.fixture
def run_study(tmp_path, capsys):
    def run(*arguments):
        command.main([*arguments, "--out", str(tmp_path)])
        return capsys.readouterr()

    return run


def test_paper_study_runs_and_resumes(run_study, tmp_path):
    arguments = ["paper", "--only", "karate/gcn/lorentz", "--seeds", "2"]
    first = run_study(*arguments)
    (record,) = Records(tmp_path / "paper.json").values()
    assert len(record["test"]) == 2 and min(record["test"]) > 0.5
    assert f"| karate | GCN | 46 | 47 |  |  | **{100 * np.mean(record['test']):.1f}" in first.out
    resumed = run_study(*arguments, "--resume")
    assert resumed.out == first.out and "karate" in first.err and not resumed.err


def test_unknown_job_name_is_rejected(run_study):
    with pytest.raises(SystemExit, match="No job's name contains 'mars'"):
        run_study("paper", "--only", "mars")


def test_generated_graph_has_the_requested_homophily_and_label_rate():
    data = synthetic.generate_graph(synthetic.Scenario(0.6, 1.0, 0.1), seed=0)
    source, target = data.y[data.edge_index]
    assert (source == target).float().mean() == pytest.approx(0.6 + 0.4 / 4, abs=0.03)
    assert data.train_mask.float().mean() == pytest.approx(0.1, abs=0.001)


@pytest.mark.parametrize("name", command.STUDIES)
def test_published_tables_match_the_stored_scores(name):
    directory, study = command.RESULTS_DIRECTORY, command.STUDIES[name]
    pages = [directory.parents[2] / "docs/results.md", directory.parent / "README.md"]
    records = Records(directory / study.filename)
    assert records
    assert any(study.format_records(records) in page.read_text("utf-8") for page in pages)
