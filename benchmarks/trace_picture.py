"""Draws a file of `model.trace` as SVG, with a row for each rank and a box for each piece of work."""

import json
from pathlib import Path
from typing import Any

_WIDTH = 820
_LEFT = 52
_ROW = 30
_LEAST_LABELLED_WIDTH = 8
# For a rank's first range of layers, and for its second.
_COLOURS = {
    "forward": ("#9ecae1", "#4a9bd0"),
    "backward": ("#fdd0a2", "#f59a4a"),
    "weights": ("#c7e9c0", "#6cbf72"),
    "prefill": ("#9ecae1", "#4a9bd0"),
    "decode": ("#fdd0a2", "#f59a4a"),
}
_OTHER_COLOURS = ("#cccccc", "#cccccc")


def draw(trace_file: Path, picture: Path) -> None:
    trace = json.loads(trace_file.read_text())
    idle_shares = trace["otherData"]["idle_shares"]
    work = [event for event in trace["traceEvents"] if event.get("cat") == "work"]
    microseconds = max(event["ts"] + event["dur"] for event in work)
    scale = (_WIDTH - _LEFT - 64) / microseconds

    shapes = []
    for rank, share in enumerate(idle_shares):
        shapes.append(_text(4, rank * _ROW + 22, f"rank {rank}"))
        shapes.append(_text(_WIDTH - 58, rank * _ROW + 22, f"{share:.0%} idle"))
        rank_work = [event for event in work if event["pid"] == rank + 1]
        first_range = min(event["args"].get("range", 0) for event in rank_work if event["args"])
        for event in rank_work:
            shapes += _box(
                event, rank, scale, is_second=event["args"].get("range", first_range) != first_range
            )

    legend_y = len(idle_shares) * _ROW + 12
    names = dict.fromkeys(event["name"] for event in work)
    for place, name in enumerate(names):
        left = _LEFT + place * 96
        colour, _ = _COLOURS.get(name, _OTHER_COLOURS)
        shapes += [_rectangle(left, legend_y, 12, 12, colour), _text(left + 16, legend_y + 10, name)]
    shapes.append(_text(_WIDTH - 100, legend_y + 10, f"{microseconds / 1e6:.1f} s"))

    height = legend_y + 20
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" '
        'font-family="sans-serif" font-size="11">'
    )
    background = _rectangle(0, 0, _WIDTH, height, "white")
    picture.write_text("\n".join([opening, background, *shapes, "</svg>", ""]))


def _box(event: dict[str, Any], rank: int, scale: float, is_second: bool) -> list[str]:
    left = _LEFT + event["ts"] * scale
    width = event["dur"] * scale
    colour = _COLOURS.get(event["name"], _OTHER_COLOURS)[is_second]
    shapes = [_rectangle(left, rank * _ROW + 6, max(width - 0.5, 0.3), _ROW - 4, colour)]
    if "microbatch" in event["args"] and width >= _LEAST_LABELLED_WIDTH:
        shapes.append(_text(left + width / 2 - 3.5, rank * _ROW + 23, str(event["args"]["microbatch"])))
    return shapes


def _rectangle(left: float, top: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{left:.1f}" y="{top}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def _text(left: float, baseline: float, text: str) -> str:
    return f'<text x="{left:.1f}" y="{baseline}">{text}</text>'
