"""Run the benchmarks and print their tables."""

import argparse
import importlib

import torch

SUITES = ["headline", "small", "geometries", "wide", "scaling", "startup", "geometry"]

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("suite", nargs="?", default="headline", choices=[*SUITES, "all"])
parser.add_argument("--device", default="cpu", type=torch.device)
parser.add_argument("--graphs", nargs="+", default=["cora", "pubmed", "power-law"])
parser.add_argument("--only", default="", help="run the wide cases whose names contain this")
parser.add_argument(
    "--compile",
    default=True,
    action=argparse.BooleanOptionalAction,
    help="try torch.compile on PyG's model, which needs a C++ compiler and some minutes",
)
options = parser.parse_args()
torch.manual_seed(0)
print(f"torch {torch.__version__}, {options.device}, {torch.get_num_threads()} threads")
for suite in SUITES if options.suite == "all" else [options.suite]:
    importlib.import_module(f"benchmarks.{suite}").run_suite(options)
