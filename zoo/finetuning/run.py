"""A fine-tuning run, from its files to its last save: the work of `zoo train`."""

import itertools
import math
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from zoo.api.load import load
from zoo.api.model import Model
from zoo.checkpoint.address import Address
from zoo.checkpoint.precision import dtype_name
from zoo.client.training.optimizer import Optimizer
from zoo.core.checks import number
from zoo.core.terminal import is_first_process, printable
from zoo.data.files.json_records import read_records
from zoo.data.records.omissions import checked_ignore
from zoo.data.records.preferences import is_preference
from zoo.finetuning.digests import contents_digest, model_identity, records_digest
from zoo.finetuning.divergence import DivergenceGuard
from zoo.finetuning.dpo import DpoObjective
from zoo.finetuning.objectives import Objective, SupervisedObjective
from zoo.finetuning.options import RunOptions
from zoo.finetuning.run_folder import RunFolder
from zoo.finetuning.run_log import RunLog
from zoo.finetuning.schedule import lr_factor, shuffled_batches
from zoo.training.samples import MASKED

# The load options that find a model within MODEL.
_ADDRESS_OPTIONS = ("revision", "subfolder", "gguf_file")
# The load options that do not apply to the run's own save, which holds their result.
_ORIGIN_OPTIONS = (*_ADDRESS_OPTIONS, "config", "generation_config")
# The load options that decide what a step learns, so that a run resumes only with the same.
_LEARNING_OPTIONS = ("quantize", "activations", "gguf_file", "config", "generation_config", "vision")


class Run:
    """The constructor reads and parses the data, with no model. Then call `train` or `show_samples`."""

    def __init__(self, options: RunOptions) -> None:
        self.options = options
        self._records = read_records(options.data)
        first_record = next(iter(self._records.values()))
        self._is_dpo = options.dpo or is_preference(first_record)
        eval_records = read_records(options.eval_data) if options.eval_data else {}
        checked_ignore(options.ignore, [*self._records.values(), *eval_records.values()])

        self.objective = self._make_objective(self._records)
        self.eval_objective = self._make_objective(eval_records) if eval_records else None
        steps_per_epoch = math.ceil(len(self._records) / options.batch_size)
        self.total_steps = options.steps or options.epochs * steps_per_epoch

    def _make_objective(self, records: dict[str, Any]) -> Objective:
        if self._is_dpo:
            beta = number("--beta", self.options.beta, zero=False)
            return DpoObjective(records, beta, self.options.ignore)
        return SupervisedObjective(records, self.options.ignore)

    def batches(self, steps_done: int = 0) -> Iterator[list[int]]:
        """The record indices of each step that is left."""
        batches = shuffled_batches(len(self.objective), self.options.batch_size, self.options.seed)
        return itertools.islice(batches, steps_done, self.total_steps)

    def show_samples(self, count: int) -> None:
        """Print the first `count` samples, with their learnt tokens marked."""
        with self._load_origin(self.options.load_options) as model:
            self.objective.tokenize(model)
            if not is_first_process():
                return
            named_samples = []
            for name, samples in zip(self.objective.names, self.objective.samples, strict=True):
                named_samples += [(name, sample) for sample in samples]
            for name, sample in named_samples[:count]:
                labels = sample["labels"]
                learnt = sum(label != MASKED for label in labels[1:])
                print(
                    f"{printable(name)}: {learnt} of {len(labels)} tokens are learnt, those between ⟦ and ⟧"
                )
                print(printable(model.marked_text(sample)), end="\n\n")

    def train(self) -> None:
        """Take all steps that are left, from the start or from the output folder's last save."""
        options = self.options
        folder = self._open_folder()
        load_options = dict(options.load_options, revision=folder.revision)
        if load_options.get("dtype", "auto") == "auto":
            load_options["dtype"] = folder.dtype

        # DPO compares with the model that the run began with, so a resumed run first loads that one.
        needs_separate_reference = self._is_dpo and folder.has_save
        if needs_separate_reference:
            if folder.is_origin:
                raise ValueError(
                    "DPO compares with the model that the run began with, so name that as MODEL, "
                    f"and not {folder.path}"
                )
            with self._load_origin(load_options) as reference:
                self._tokenize(reference)

        with self._load_latest(folder, load_options | {"trainable": True}) as model:
            if not needs_separate_reference:
                self._tokenize(model)
            for objective, indices in self._used_records():
                objective.check_samples(model, indices)
            optimizer = model.optimizer(
                lr=options.lr,
                weight_decay=options.weight_decay,
                frozen=options.freeze,
                schedule=partial(lr_factor, warmup=options.warmup, total_steps=self.total_steps),
                resume=options.output if folder.has_save else None,
            )
            _TrainingLoop(self, model, optimizer, folder).run()

        if is_first_process():
            result = "adapter" if options.lora else "model"
            steps = optimizer.steps + optimizer.skipped
            skipped = f", of which {optimizer.skipped} were skipped" if optimizer.skipped else ""
            print(f"{options.output} holds the {result} after {steps} steps{skipped}")

    def _open_folder(self) -> RunFolder:
        options = self.options
        records = self._records.values()
        whole_digest = records_digest(records)
        settings = {
            "data_digest": whole_digest if self._is_dpo else contents_digest(records),
            "records_digest": whole_digest,
            "batch_size": options.batch_size,
            "seed": options.seed,
            "ignore": sorted(set(options.ignore)),
            "freeze": sorted(set(options.freeze)),
            "router_loss": options.router_loss,
            "lora": options.lora,
            "dpo_beta": options.beta if self._is_dpo else None,
        }
        for name in _LEARNING_OPTIONS:
            settings[name] = options.load_options.get(name)
        if self._is_dpo and isinstance(options.lora, str):
            settings["reference_adapter"] = model_identity(options.lora)
        address_options = {name: options.load_options.get(name) for name in _ADDRESS_OPTIONS}
        return RunFolder(options.output, Address(options.model, **address_options), settings, options.resume)

    def _load_origin(self, load_options: Mapping[str, Any]) -> Model:
        """Load MODEL, with the LoRA that the run begins with unless `load_options` name another."""
        lora = self.options.lora
        seed = abs(self.options.seed) if lora else 0  # for a new LoRA's weights
        arguments = {"lora": lora, **load_options, "task": "generate", "seed": seed}
        return load(self.options.model, **arguments)

    def _load_latest(self, folder: RunFolder, load_options: dict[str, Any]) -> Model:
        """Load the weights that the next step starts from."""
        if not folder.has_save:
            return self._load_origin(load_options)
        if self.options.lora and not folder.is_origin:
            return self._load_origin(load_options | {"lora": folder.path})
        arguments = {name: value for name, value in load_options.items() if name not in _ORIGIN_OPTIONS}
        arguments["lora"] = folder.path if self.options.lora else None
        arguments["task"] = "generate"
        return load(folder.path, **arguments)

    def _tokenize(self, model: Model) -> None:
        """Make the samples of both files. Under DPO, `model` also scores them as the reference."""
        for objective, indices in self._used_records():
            objective.tokenize(model)
            if isinstance(objective, DpoObjective):
                objective.score_reference(model, indices)

    def _used_records(self) -> Iterator[tuple[Objective, list[int]]]:
        """Each objective, with the indices of its records that the run uses. A short run uses only some."""
        yield self.objective, sorted(set(itertools.chain.from_iterable(self.batches())))
        if self.eval_objective is not None:
            yield self.eval_objective, list(range(len(self.eval_objective)))


class _TrainingLoop:
    """The steps of a run whose model is loaded, with their evaluations, logs and saves."""

    def __init__(self, run: Run, model: Model, optimizer: Optimizer, folder: RunFolder) -> None:
        self._run = run
        self._options = run.options
        self._model = model
        self._optimizer = optimizer
        self._folder = folder
        self._steps_at_start = optimizer.steps + optimizer.skipped
        self._start_time = time.monotonic()
        self._guard = DivergenceGuard(
            loss_of=lambda batch: self._measure(run.objective, batch)["loss"],
            saved_step=self._steps_at_start if folder.has_save else None,
        )

    def run(self) -> None:
        options = self._options
        batches = self._run.batches(self._steps_at_start)
        with self._open_log() as log:
            for step, batch in enumerate(batches, self._steps_at_start + 1):
                is_save_due = step % options.save_every == 0 or step == self._run.total_steps
                is_eval_due = options.eval_every is not None and step % options.eval_every == 0
                metrics = self._train_on(batch)
                if is_save_due or is_eval_due:
                    metrics |= self._evaluate()
                if log is not None:
                    log.append(step, metrics)
                    self._print_progress(step, metrics)
                self._guard.check_step(step)
                if is_save_due:
                    self._save(step, log)

    def _open_log(self) -> AbstractContextManager[RunLog | None]:
        """The run's log in the first process, which also locks the folder. None in the others."""
        if not is_first_process():
            return nullcontext()
        dtype = dtype_name(self._model.dtype)
        return self._folder.open_for_writing(dtype, self._model.checkpoint.address, self._steps_at_start)

    def _train_on(self, batch: list[int]) -> dict[str, float]:
        options = self._options
        metrics = self._run.objective.run(
            self._model,
            batch,
            router_loss=self._folder.router_loss,
            microbatch_tokens=options.microbatch_tokens,
            activation_checkpointing=options.activation_checkpointing,
        )
        metrics["lr"] = self._optimizer.lr  # before the step, which moves it on
        metrics["grad_norm"] = self._guard.step(self._optimizer, batch, options.max_grad_norm)
        # For each layer with experts, the tokens of its busiest expert as a multiple of the mean.
        imbalances = [
            float(tokens.max() / tokens.float().mean()) for tokens in self._model.expert_load.values()
        ]
        if imbalances:
            metrics["max_expert_load"] = max(imbalances)
        return metrics

    def _evaluate(self) -> dict[str, float]:
        objective = self._run.eval_objective
        if objective is None:
            return {}
        metrics = self._measure(objective, list(range(len(objective))))
        return {f"eval_{name}": value for name, value in metrics.items()}

    def _measure(self, objective: Objective, indices: list[int]) -> dict[str, float]:
        """The loss on some records, without gradients and without the experts' balancing loss."""
        return objective.run(
            self._model,
            indices,
            backward=False,
            router_loss=0,
            microbatch_tokens=self._options.microbatch_tokens,
        )

    def _print_progress(self, step: int, metrics: dict[str, float]) -> None:
        total_steps = self._run.total_steps
        seconds_per_step = (time.monotonic() - self._start_time) / (step - self._steps_at_start)
        minutes_left = seconds_per_step * (total_steps - step) / 60
        parts = [
            f"step {step}/{total_steps}",
            f"loss {metrics['loss']:.4f}",
            f"norm {metrics['grad_norm']:.3f}",
        ]
        if "eval_loss" in metrics:
            parts.append(f"eval loss {metrics['eval_loss']:.4f}")
        parts.append(f"{minutes_left:.1f} min left")
        print("  ".join(parts), file=sys.stderr)

    def _save(self, step: int, log: RunLog | None) -> None:
        self._guard.check_before_save(step, self._optimizer.skipped)
        if log is not None:
            log.sync()
        self._model.save(self._options.output, optimizer=self._optimizer)
        self._guard.saved_step = step
