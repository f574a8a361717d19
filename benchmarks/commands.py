"""Times each command in a new process, including imports: `python benchmarks/commands.py`.

Named data sets are read from $MANIFOLDNN_DATA. The exit code is 1 if a command fails or exceeds
its time limit.
"""

import subprocess
import sys
import tempfile
import time

# Each command with its limit in seconds. Later commands read the model that `train` writes.
COMMANDS = {
    "--help": 0.5,
    "inspect polbooks": None,
    "inspect airport": None,
    "train airport --no-search --out airport.model": None,
    "predict airport.model airport --out classes.csv": None,
    "plot airport.model airport --out points.png": None,
    "compare": 60,
}


def main():
    has_failed = False
    with tempfile.TemporaryDirectory() as output_directory:
        for command, time_limit in COMMANDS.items():
            start_time = time.perf_counter()
            result = subprocess.run(
                [sys.executable, "-m", "manifoldnn", *command.split()],
                cwd=output_directory,
                capture_output=True,
                text=True,
            )
            seconds = time.perf_counter() - start_time
            status = f"limit {time_limit:g} s" if time_limit else ""
            if result.returncode:
                status = "FAILED: " + result.stderr.strip().rpartition("\n")[2]
            elif time_limit and seconds > time_limit:
                status = f"FAILED: over the {status}"
            has_failed |= status.startswith("FAILED")
            print(f"{command:<50}{seconds:7.2f} s  {status}", flush=True)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
