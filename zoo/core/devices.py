"""Which mixes of CPUs and GPUs a layout can run on."""

from collections.abc import Sequence

from parallel.mesh import Axis, Layout


def is_gpu(device: str) -> bool:
    return device.startswith("cuda")


def require_compatible_devices(
    devices: Sequence[str], layout: Layout, *, trainable: bool, exact: bool
) -> None:
    """Refuse a CPU beside a GPU, except where the two only pass results to each other."""
    if pair := _unlike_pair(devices, layout, "tp"):
        raise ValueError(
            f"the tp={layout.tp} ranks of a stage must all be on CPUs or all on GPUs, but {pair}; "
            "ranks are numbered with tp fastest, then cp, pp and dp"
        )
    if trainable and (pair := _unlike_pair(devices, layout, "dp")):
        raise ValueError(
            f"in training, a stage must be on the same kind of device in all dp={layout.dp} replicas, "
            f"which share its weights, but {pair}"
        )
    if pair := _unlike_pair(devices, layout, "cp"):
        raise ValueError(
            f"the cp={layout.cp} ranks of a sample must all be on CPUs or all on GPUs, but {pair}"
        )
    if layout.experts_span_replicas and (pair := _unlike_pair(devices, layout, "dp")):
        raise ValueError(f"the ranks that trade tokens for their experts must be of one kind, but {pair}")
    if exact and (pair := _unlike_pair(devices, layout, "pp") or _unlike_pair(devices, layout, "dp")):
        raise ValueError(f"exact=True cannot mix CPUs and GPUs, which round differently, but {pair}")


def _unlike_pair(devices: Sequence[str], layout: Layout, axis: Axis) -> str:
    """Describes two ranks along `axis` of which only one is on a GPU, or is empty if there are none."""
    for rank, device in enumerate(devices):
        first = layout.rank_at(layout.coordinates(rank)._replace(**{axis: 0}))
        if is_gpu(device) != is_gpu(devices[first]):
            return f"rank {first} is on {devices[first]} and rank {rank} is on {device}"
    return ""
