"""The steps of a run whose model is loaded, with their evaluations, logs and saves."""

import operator
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from zoo.api.model import Model
from zoo.checkpoint.precision import dtype_name
from zoo.client.training.optimizer import Optimizer
from zoo.core.terminal import is_first_process
from zoo.finetuning.divergence import DivergenceGuard
from zoo.finetuning.kept_saves import KeptSaves
from zoo.finetuning.objectives import Objective, Share
from zoo.finetuning.options import RunOptions
from zoo.finetuning.programs import Programs
from zoo.finetuning.replica_data import ReplicaData
from zoo.finetuning.run_folder import RunFolder
from zoo.finetuning.run_log import RunLog
from zoo.finetuning.saves import Saves


class TrainingLoop:
    """Takes a step for each of the shares of `data` that the optimizer has not had yet."""

    def __init__(
        self,
        options: RunOptions,
        programs: Programs,
        data: ReplicaData,
        eval_data: ReplicaData | None,
        model: Model,
        optimizer: Optimizer,
        folder: RunFolder,
    ) -> None:
        self._options = options
        self._programs = programs
        self._data = data
        self._eval_data = eval_data
        self._model = model
        self._optimizer = optimizer
        self._folder = folder
        self._total_steps = len(data.shares)
        self._steps_at_start = optimizer.steps + optimizer.skipped
        self._start_time = time.monotonic()
        self._is_terminated = False
        self._log: RunLog | None = None  # only the first process has it
        self._guard = DivergenceGuard(
            loss_of=lambda share: self._measure(data.objective, share)["loss"],
            saved_step=lambda: self._saves.wait(),
        )

    def run(self) -> bool:
        """Returns whether the run has reached its end, or else was stopped by SIGTERM."""
        with self._writing(), self._noting_sigterm():
            for step in range(self._steps_at_start + 1, self._total_steps + 1):
                # Any one program may notice these, and all must then act before the same step.
                noticed = {"failed save": self._saves.poll(), "sigterm": self._is_terminated}
                alarms = self._programs.merged({alarm for alarm in noticed if noticed[alarm]}, operator.or_)
                if "failed save" in alarms:
                    self._saves.wait()  # which raises the save's error
                if "sigterm" in alarms:
                    self._stop_after(step - 1)
                    return False
                self._take(step)
        return True

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """The first process locks the folder and opens the log."""
        model = self._model
        folder = self._folder
        with ExitStack() as stack:
            kept = None
            with self._programs.together():
                if is_first_process():
                    loaded_from = model.checkpoint.address
                    writing = folder.open_for_writing(
                        dtype_name(model.dtype), loaded_from, self._steps_at_start
                    )
                    self._log = stack.enter_context(writing)
                    kept = KeptSaves(folder.path, self._options.keep)
            saved_step = self._steps_at_start if folder.has_save else None
            self._saves = Saves(model, self._optimizer, folder.path, saved_step, kept, self._programs)
            yield

    @contextmanager
    def _noting_sigterm(self) -> Iterator[None]:
        def note(*_: object) -> None:
            self._is_terminated = True

        earlier_handler = signal.signal(signal.SIGTERM, note)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, earlier_handler)

    def _take(self, step: int) -> None:
        options = self._options
        is_last = step == self._total_steps
        is_save_due = step % options.save_every == 0 or is_last
        is_eval_due = options.eval_every is not None and step % options.eval_every == 0
        metrics = self._train_on(self._data.shares[step - 1])
        if is_save_due or is_eval_due:
            metrics |= self._evaluate()
        if self._log is not None:
            self._log.append(step, metrics)
            self._print_progress(step, metrics)
        self._guard.check_step(step)
        if is_save_due:
            self._guard.check_skipped_steps(step, self._optimizer.skipped)
            self._save(step, wait=is_last)

    def _stop_after(self, step: int) -> None:
        """Save, but neither evaluate nor judge the skipped steps, since an unbroken run would not here."""
        if step > (self._saves.step or 0):
            self._save(step, wait=True)
        self._saves.wait()
        if self._log is not None:
            outcome = (
                f"{self._folder.path} holds step {step} of {self._total_steps}"
                if step
                else "no step was taken"
            )
            print(f"Stopped by SIGTERM: {outcome}. Pass --resume to go on", flush=True)

    def _save(self, step: int, wait: bool) -> None:
        self._guard.check_weights(step)
        if self._log is not None:
            self._log.sync()
        self._saves.save(step, wait)

    def _train_on(self, share: Share) -> dict[str, float]:
        options = self._options
        metrics = self._data.objective.run(
            self._model,
            share,
            router_loss=self._folder.router_loss,
            microbatch_tokens=options.microbatch_tokens,
            activation_checkpointing=options.activation_checkpointing,
        )
        metrics["lr"] = self._optimizer.lr  # before the step, which moves it on
        metrics["grad_norm"] = self._guard.step(self._optimizer, share, options.max_grad_norm)
        # For each layer with experts, the tokens of its busiest expert as a multiple of the mean.
        imbalances = [
            float(tokens.max() / tokens.float().mean()) for tokens in self._model.expert_load.values()
        ]
        if imbalances:
            metrics["max_expert_load"] = max(imbalances)
        return metrics

    def _evaluate(self) -> dict[str, float]:
        if self._eval_data is None:
            return {}
        [share] = self._eval_data.shares
        metrics = self._measure(self._eval_data.objective, share)
        return {f"eval_{name}": value for name, value in metrics.items()}

    def _measure(self, objective: Objective, share: Share) -> dict[str, float]:
        """The loss on some records, without gradients and without the experts' balancing loss."""
        return objective.run(
            self._model,
            share,
            backward=False,
            router_loss=0,
            microbatch_tokens=self._options.microbatch_tokens,
        )

    def _print_progress(self, step: int, metrics: dict[str, float]) -> None:
        seconds_per_step = (time.monotonic() - self._start_time) / (step - self._steps_at_start)
        minutes_left = seconds_per_step * (self._total_steps - step) / 60
        parts = [
            f"step {step}/{self._total_steps}",
            f"loss {metrics['loss']:.4f}",
            f"norm {metrics['grad_norm']:.3f}",
        ]
        if "eval_loss" in metrics:
            parts.append(f"eval loss {metrics['eval_loss']:.4f}")
        parts.append(f"{minutes_left:.1f} min left")
        print("  ".join(parts), file=sys.stderr)
