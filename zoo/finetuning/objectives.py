"""What a run makes of its records: their samples, and a loss on those."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from zoo.api.model import Model
from zoo.data.records.supervised import parse_record
from zoo.data.samples import CheckedSample, SampleReader


class Objective(ABC):
    """A loss on the records of one file. Methods take a record by its index in that file.

    A record passes through three stages, once each. The constructor parses it, so that most mistakes show
    before a model is loaded. `tokenize` makes its samples, and `check_samples` readies those for `run`.
    """

    uses_default_loss: bool  # or else a loss function

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)
        self.samples: list[list[dict[str, Any]]] = []  # of each record, from `tokenize` to `check_samples`
        self._checked_samples: dict[int, list[CheckedSample]] = {}

    def __len__(self) -> int:
        return len(self.names)

    @abstractmethod
    def tokenize(self, model: Model) -> None:
        """Fill `samples`."""

    def check_samples(self, model: Model, indices: Iterable[int]) -> None:
        """Check the samples of the records that will be used, so that no step has to, and drop the rest."""
        reader = SampleReader(model.prompt_reader, model.blueprint, labelled=self.uses_default_loss)
        for index in indices:
            name = self.names[index]
            self._checked_samples[index] = [reader.check(sample, name) for sample in self.samples[index]]
        self.samples = []

    @abstractmethod
    def run(self, model: Model, indices: Sequence[int], **options: Any) -> dict[str, float]:
        """Call `model.forward_backward` with `options` on some records. Returns the loss and the metrics."""


class SupervisedObjective(Objective):
    """The mean cross-entropy of the learnt tokens. `records` are as a file has them, by their names."""

    uses_default_loss = True

    def __init__(self, records: Mapping[str, Any], ignore: Sequence[str] = ()) -> None:
        super().__init__(records)
        self._records = [parse_record(record, name, ignore) for name, record in records.items()]

    def tokenize(self, model: Model) -> None:
        records: list[Any] = self._records  # `samples` takes parsed records too, though users give dicts
        self.samples = model.samples(records, grouped=True)

    def run(self, model: Model, indices: Sequence[int], **options: Any) -> dict[str, float]:
        samples = [sample for index in indices for sample in self._checked_samples[index]]
        loss = model.forward_backward(samples, **options)
        return {"loss": loss, **model.metrics}
