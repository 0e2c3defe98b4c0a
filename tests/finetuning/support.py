"""Runs `zoo train` on the model whose tokens are characters."""

import json
from pathlib import Path

from tests.support.characters import folder
from tests.support.command import run_zoo

EXAMPLES = Path(__file__).parents[2] / "examples"
RECORDS = [
    {"text": f"the {animal} eats at {hour}"} for hour, animal in enumerate(["owl", "yak", "eel", "ant"])
]


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def train(data, output, *options):
    return run_zoo("train", folder(), data, "--output", output, "--device", "cpu", "--lr", 0.01, *options)


def log(output):
    return [json.loads(line) for line in (output / "losses.jsonl").read_text().splitlines()]
