"""The saves of a run, which are written while it goes on."""

from concurrent.futures import Future
from pathlib import Path

from zoo.api.model import Model
from zoo.client.training.optimizer import Optimizer
from zoo.finetuning.kept_saves import KeptSaves
from zoo.finetuning.programs import Programs


class Saves:
    """Saves to `output`, which holds the save of `step`, if any. Only the first program has `kept`."""

    def __init__(
        self,
        model: Model,
        optimizer: Optimizer,
        output: Path,
        step: int | None,
        kept: KeptSaves | None,
        programs: Programs,
    ) -> None:
        self.step = step  # of the latest save, which may not be whole yet
        self._model = model
        self._optimizer = optimizer
        self._output = output
        self._kept = kept
        self._programs = programs
        self._writing: Future[None] | None = None
        self._drop_old()  # in case the run was killed before it got to that

    def save(self, step: int, wait: bool) -> None:
        earlier_step = self.wait()
        with self._programs.together():
            if self._kept and earlier_step is not None:
                self._kept.keep(earlier_step)
        self._writing = self._model.save(self._output, optimizer=self._optimizer, wait=wait)
        self.step = step
        if wait:
            self._drop_old()

    def poll(self) -> bool:
        """Tidy up after a save that has ended. Returns whether this program knows that it has failed."""
        if self._writing is None or not self._writing.done():
            return False
        if self._writing.exception() is not None:
            return True
        self._writing = None
        self._drop_old()
        return False

    def wait(self) -> int | None:
        """The step of the latest save, once that is whole. If it has failed, every program raises."""
        with self._programs.together():
            if self._writing is not None:
                self._writing.result()
            self.poll()
        return self.step

    def _drop_old(self) -> None:
        if self._kept and self.step is not None:
            self._kept.drop_old(self.step)
