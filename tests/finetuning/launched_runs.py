"""What each launched rank runs for test_layouts.py: the commands of a JSON file, with what each did."""

import json
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import zoo
from tests.support.command import run_zoo
from tests.support.hindered_saves import fill_the_disk, hinder
from zoo.data.labels.labeller import Labeller
from zoo.data.records.omissions import Omissions

RANK = int(os.environ["RANK"])
COMMANDS = Path(sys.argv[1])


def spy(owner, name, function=None):
    return mock.patch.object(owner, name, autospec=True, side_effect=function or getattr(owner, name))


def run(arguments, by_rank=None, sigterm=None, full_disk=None):
    """`by_rank` has further arguments for some ranks, and `sigterm` a rank and the call at which it comes.

    The rank `full_disk` can write no weights.
    """
    real = zoo.Model.forward_backward

    def forward_backward(model, *arguments, **options):
        hinder(model._client.local_runtime, victim=full_disk, blow=fill_the_disk)
        if [RANK, calls.call_count] == sigterm:
            os.kill(os.getpid(), signal.SIGTERM)
        return real(model, *arguments, **options)

    with (
        spy(zoo.Model, "forward_backward", forward_backward) as calls,
        spy(Omissions, "kept_fields") as parse,
        spy(Labeller, "label") as label,
    ):
        status, _, err = run_zoo(*arguments, *(by_rank or {}).get(str(RANK), []))
    tokenised = sorted({call.args[1].name for call in label.call_args_list})
    return {"status": status, "err": err, "parsed": parse.call_count, "tokenised": tokenised}


results = {name: run(**command) for name, command in json.loads(COMMANDS.read_text()).items()}
COMMANDS.with_name(f"{RANK}.json").write_text(json.dumps(results))
