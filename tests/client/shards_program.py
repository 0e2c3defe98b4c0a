"""Runs on two hosts, each with a hub on its own loopback, and writes what it found. See test_shards.py."""

import json
import os
import sys
from pathlib import Path

import pytest

import zoo
from tests.support.mock_hub import mock_hub

IDS = [5, 6, 7, 8]


def main(plain, quantized_parts, tuned, output):
    rank = int(os.environ["RANK"])
    found = {}
    with mock_hub(pytest.MonkeyPatch(), output / f"cache-{rank}") as hub:
        hub.add("maker/model", plain)
        with zoo.load("maker/model", pp=2, layers="measured", device="cpu") as model:
            found["tokens"] = model.generate([IDS], max_tokens=5)[0].token_ids
            found["layers"] = model.blueprint.layout.stage_layers(rank)
        found["fetched"] = sorted(file.split(".")[0] for file in hub.fetched if file.endswith(".safetensors"))

    options = {"pp": 2, "layers": [1, 2], "device": "cpu"}
    with zoo.load(quantized_parts / str(rank), **options) as model:
        if rank == 0:
            model.save(output / "quantized")
        model.follow()
    with zoo.load(quantized_parts / str(rank), lora={"r": 2}, **options) as model:
        model.save(output / "adapter")
    for name, folder in ("lacking", quantized_parts / "0"), ("different", [plain, tuned][rank]):
        try:
            zoo.load(folder, **options)
        except OSError as error:
            found[name] = str(error)
    (output / f"{rank}.json").write_text(json.dumps(found))


main(*map(Path, sys.argv[1:]))
