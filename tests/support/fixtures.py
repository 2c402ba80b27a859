"""Small input files, training options and helper functions that many tests use."""

import csv
import random
import subprocess
import sys
from pathlib import Path

CLI_PATH = str(Path(sys.executable).with_name("mar-gym"))
TINY_OPTIONS = {
    "lstm": {"epochs": 1, "episodes": 2, "hidden": 8},
    "lstm-plus": {"epochs": 2, "imitation_share": 0.5, "epoch_size": 1000, "fine_tuning_rounds": 1, "hidden": 8},
    "ppo": {"epochs": 1, "rollouts": 1, "rollout_size": 1000, "minibatches": 2, "hidden": 8},
}
TINY_SESSION_OPTIONS = {
    "lstm-plus": {"epochs": 2, "imitation_share": 0.5, "rounds": 1, "round_size": 1000, "hidden": 8},
    "ppo": TINY_OPTIONS["ppo"],
}
SITES = [(k + 1, 48.85 + 0.011 * (k // 3) + 0.001 * k, 2.33 + 0.013 * (k % 3)) for k in range(9)]
START_S = 1_710_400_020  # 2024-03-14 07:07:00 UTC

GREEDY_AGENT_SOURCE = """
import numpy as np

def place(observation, mask):
    return int(np.where(mask, observation["regret"], np.inf).argmin())
"""


def run_cli_subprocess(*arguments, **options):
    """Run `mar-gym` with `arguments` and capture its output. `options` are passed to `subprocess.run`."""
    return subprocess.run([CLI_PATH, *map(str, arguments)], capture_output=True, text=True, **options)


def write_file(path, text, encoding="utf-8"):
    """Write `text` to `path` in `encoding`, creating its directory, and return the path."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def format_csv(header, rows):
    """Return the CSV text of the comma-separated `header` and of `rows`, without quoting."""
    return "\n".join(",".join(map(str, row)) for row in [header.split(","), *rows]) + "\n"


def format_sites_csv():
    """Return `SITES` as the text of a site list."""
    return format_csv("site_id,lat,lon", [(site, f"{lat:.4f}", f"{lon:.4f}") for site, lat, lon in SITES])


def generate_trace_rows(users=12, minutes=60):
    """Return (user, time, site) rows of `users` users who move at random among `SITES` for `minutes` minutes."""
    rng, rows = random.Random(0), []
    for user in range(users):
        site = rng.randint(1, 9)
        for minute in range(minutes):
            site = rng.randint(1, 9) if rng.random() < 0.2 else site
            rows.append((f"u{user}", START_S + 60 * minute, site))
    return rows


def read_csv_rows(path):
    """Return the rows of the CSV file `path` as dictionaries."""
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))
