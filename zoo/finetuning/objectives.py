"""What a run makes of its records: their samples, and a loss on those."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from zoo.api.model import Model
from zoo.data.records.record import ChatRecord, Record
from zoo.data.records.supervised import parse_record
from zoo.data.samples import CheckedSample, SampleReader

Samples = list[dict[str, Any]]


class Share(NamedTuple):
    """This replica's part of a batch of records."""

    names: Sequence[str]
    batch_size: int  # the records of all replicas


class Objective(ABC):
    """A loss on one replica's `records` of a file. They are as the file has them, by their names.

    A record passes through three stages, once each. The constructor parses it, so that most mistakes show
    before a model is loaded. `tokenize` makes its samples, and `check_samples` readies those for `run`.
    """

    uses_default_loss: bool  # or else a loss function

    def __init__(self, records: Mapping[str, Any], ignore: Sequence[str] = ()) -> None:
        self.names = list(records)
        self.samples: list[Samples] = []  # of each record, from `tokenize` to `check_samples`
        self._ignore = ignore
        self._parsed = [self._parse(record, name) for name, record in records.items()]
        self._probes: list[Record] = []
        self._checked_samples: dict[str, list[CheckedSample]] = {}

    def first_conversation(self) -> int | None:
        """The place among `names` of the first record that the chat template renders."""
        places = (place for place, parts in enumerate(self._parsed) if isinstance(parts[0], ChatRecord))
        return next(places, None)

    def probe_with(self, name: str, record: Any) -> None:
        """Have `tokenize` see this conversation first, and so learn from it how the template ends answers."""
        self._probes = self._parse(record, name)

    def tokenize(self, model: Model) -> None:
        """Fill `samples`."""
        # `samples` takes parsed records too, though users give dicts.
        records: list[Any] = [*self._probes, *itertools.chain.from_iterable(self._parsed)]
        groups = iter(model.samples(records, grouped=True)[len(self._probes) :])
        self.samples = [self._joined([next(groups) for _ in parts]) for parts in self._parsed]
        self._parsed = []

    def check_samples(self, model: Model, used_names: Collection[str]) -> None:
        """Check the samples of the records that will be used, so that no step has to, and drop the rest."""
        reader = SampleReader(model.prompt_reader, model.blueprint, labelled=self.uses_default_loss)
        for name, samples in zip(self.names, self.samples, strict=True):
            if name in used_names:
                self._checked_samples[name] = [reader.check(sample, name) for sample in samples]
        self.samples = []

    @abstractmethod
    def run(self, model: Model, share: Share, **options: Any) -> dict[str, float]:
        """Call `model.forward_backward` with `options`. Returns the whole batch's loss and metrics."""

    @abstractmethod
    def _parse(self, record: Any, name: str) -> list[Record]:
        """The texts or conversations that a record holds."""

    @abstractmethod
    def _joined(self, groups: list[Samples]) -> Samples:
        """A record's samples, from those of each thing that `_parse` gave."""


class SupervisedObjective(Objective):
    """The mean cross-entropy of the learnt tokens."""

    uses_default_loss = True

    def run(self, model: Model, share: Share, **options: Any) -> dict[str, float]:
        samples = [sample for name in share.names for sample in self._checked_samples[name]]
        loss = model.forward_backward(samples, local=True, **options)
        return {"loss": loss, **model.metrics}

    def _parse(self, record: Any, name: str) -> list[Record]:
        return [parse_record(record, name, self._ignore)]

    def _joined(self, groups: list[Samples]) -> Samples:
        [samples] = groups
        return samples
