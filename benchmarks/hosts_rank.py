"""One of zoo's two ranks in benchmarks/hosts.py: `python -m benchmarks.hosts_rank FOLDER`.

Rank 0 prints a line of JSON once the model is loaded, and one for each request that it reads.
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import zoo
from benchmarks.checkpoints import vocabulary
from benchmarks.engines import zoo_generate
from benchmarks.timing import seconds
from benchmarks.workloads import Workload


def _say(**fields: Any) -> None:
    print(json.dumps(fields), flush=True)


def _answer_requests(model: zoo.Model, folder: Path) -> None:
    for line in sys.stdin:
        request = json.loads(line)
        workload = Workload(tuple(request["lengths"]), request["new_tokens"])
        prompts = workload.prompts(vocabulary(folder))
        with model.trace(request["trace"]) as trace:
            elapsed = seconds(zoo_generate(model), prompts, workload.new_tokens)
        _say(seconds=elapsed, idle_share=trace.idle_share)


def main(folder: Path) -> None:
    load = zoo.load  # which imports torch
    start = time.perf_counter()
    with load(folder, pp=2, dtype="bfloat16", device="cpu", progress=False) as model:
        if os.environ["RANK"] == "0":
            layer_counts = [len(layers) for layers in model.blueprint.layout.layers]
            _say(seconds=time.perf_counter() - start, layers=layer_counts)
            _answer_requests(model, folder)
        model.follow()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
