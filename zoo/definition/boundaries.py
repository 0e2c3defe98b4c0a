"""Which of the bundle's tensors cross each boundary between pipeline stages."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import nn

from zoo.blocks.bundle import BundleReader, BundleWriter
from zoo.core.bundle import Boundary, Entry
from zoo.definition.network import Network

_EMBEDDING_LAYER = -1


class Span(NamedTuple):
    """How long an entry of the bundle lives."""

    entry: Entry
    layers: range  # a stage that begins with one of these needs the entry from the stage before


def bundle_spans(whole: Network) -> dict[str, Span]:
    """The span of each entry that some block reads, by the entry's name."""
    first_writes: dict[str, tuple[Entry, int]] = {}
    spans = {}
    for layer, module in _modules_in_order(whole):
        if isinstance(module, BundleWriter):
            entry, _ = first_writes.setdefault(module.name, (module.entry, layer))
            if entry != module.entry:
                raise ValueError(
                    f"the bundle's {module.name!r} is written as both {entry} and {module.entry}"
                )
        elif isinstance(module, BundleReader):
            if module.name not in first_writes:
                raise ValueError(
                    f"layer {layer} reads {module.name!r} from the bundle before any block writes it"
                )
            entry, writing_layer = first_writes[module.name]
            spans[module.name] = Span(entry, range(writing_layer + 1, layer + 1))
    return spans


def boundary_before(layer: int, spans: Mapping[str, Span], hidden_width: int) -> Boundary:
    """What is sent to a stage that begins with `layer`: the hidden states, and the entries still needed."""
    entries = {name: span.entry for name, span in spans.items() if layer in span.layers}
    return Boundary(hidden_width, entries)


def _modules_in_order(whole: Network) -> Iterator[tuple[int, nn.Module]]:
    """Every module with the index of its layer. Within a layer the writers come first."""
    for layer, part in enumerate([whole.embedding, *whole.layers], start=_EMBEDDING_LAYER):
        for module in sorted(part.modules(), key=lambda module: not isinstance(module, BundleWriter)):
            yield layer, module
