"""Import time and the first training step, each in a new process."""

import os
import subprocess
import sys
import tempfile

from benchmarks.harness import print_header, print_row

PROGRAM = """
import time
start = time.perf_counter()
import torch, torch_geometric.nn
imported_torch = time.perf_counter()
from manifoldnn import Lorentz
from manifoldnn.models import GNN
imported_library = time.perf_counter()
model = GNN(64, 128, 2, 4, geometry=Lorentz())
model(torch.randn(5000, 64), torch.randint(5000, (2, 50_000))).sum().backward()
end = time.perf_counter()
print(imported_torch - start, imported_library - imported_torch, end - imported_library)
"""


def run_suite(options):
    print_header("seconds", "import torch and PyG", "then import manifoldnn", "first step")
    with tempfile.TemporaryDirectory() as cache:
        for case in "empty cache", "filled cache":
            output = subprocess.check_output(
                [sys.executable, "-c", PROGRAM], env=os.environ | {"NUMBA_CACHE_DIR": cache}
            )
            print_row(case, *(f"{float(seconds):.1f}" for seconds in output.split()))
