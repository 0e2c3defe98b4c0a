"""Reads the files of `model.trace`."""

import json


def spans_in(file, rank):
    events = json.loads(file.read_text())["traceEvents"]
    return [event for event in events if event["ph"] == "X" and event["pid"] == rank + 1]
