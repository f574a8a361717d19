"""Run an accuracy study of docs/results.md, and print its table."""

import argparse
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from benchmarks.evidence import curvature, defaults, paper, synthetic
from benchmarks.evidence.records import Record, Records

RESULTS_DIRECTORY = Path(__file__).parent / "results"


class Study(NamedTuple):
    """The jobs of a study by name, each a function of the number of seeds, and its table."""

    filename: str
    jobs: Mapping[str, Callable[[int], Record]]
    format_records: Callable[[Records], str]


STUDIES = {
    "defaults": Study("defaults.json", defaults.JOBS, defaults.format_records),
    "synthetic": Study("synthetic.json", synthetic.JOBS, synthetic.format_records),
    "curvature": Study("curvature.json", curvature.JOBS, curvature.format_records),
    "paper": Study("paper.json", paper.TABLE_JOBS, paper.format_paper_table),
    "controls": Study("paper.json", paper.CONTROL_JOBS, paper.format_controls),
}


def main(argv: list[str] | None = None) -> None:
    """Run one study, and write each job's record under `--out` as it finishes."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.evidence", description=__doc__)
    parser.add_argument("study", choices=[*STUDIES, "published"], help="published trains nothing")
    parser.add_argument("--only", default="", help="run the jobs whose names contain this")
    parser.add_argument("--seeds", type=int, default=10, help="seeds per job")
    parser.add_argument("--out", type=Path, default=Path("evidence"), help="the output directory")
    parser.add_argument("--resume", action="store_true", help="skip the jobs saved in --out")
    options = parser.parse_args(argv)
    if options.seeds < 1:
        parser.error(f"--seeds must be at least 1, but is {options.seeds}")
    if options.study == "published":
        for name, study in STUDIES.items():
            print(
                f"{name}\n\n{study.format_records(Records(RESULTS_DIRECTORY / study.filename))}\n"
            )
        return
    study = STUDIES[options.study]
    records = Records(options.out / study.filename)
    names = [name for name in study.jobs if options.only in name]
    if not names:
        raise SystemExit(
            f"No job's name contains {options.only!r}. One is {next(iter(study.jobs))!r}."
        )
    for name in names:
        if not (options.resume and name in records):
            print(name, file=sys.stderr, flush=True)
            records.save_record(name, study.jobs[name](options.seeds))
    print(study.format_records(records))


if __name__ == "__main__":
    main()
