"""A fine-tuning run, from its files to its last save: the work of `zoo train`."""

import itertools
import math
import operator
from collections.abc import Mapping
from functools import partial
from typing import Any

from zoo.api.load import load
from zoo.api.model import Model
from zoo.checkpoint.address import Address
from zoo.core.checks import number
from zoo.core.load_options import LoadOptions
from zoo.core.terminal import is_first_process, printable
from zoo.data.files.json_records import RecordFile
from zoo.data.records.omissions import checked_ignore
from zoo.data.records.preferences import is_preference
from zoo.finetuning.digests import data_digests, model_identity
from zoo.finetuning.dpo import DpoObjective
from zoo.finetuning.loop import TrainingLoop
from zoo.finetuning.objectives import Objective, SupervisedObjective
from zoo.finetuning.options import RunOptions
from zoo.finetuning.programs import Programs, joined_programs
from zoo.finetuning.replica_data import ReplicaData
from zoo.finetuning.run_folder import RunFolder
from zoo.finetuning.schedule import lr_factor, shuffled_batches
from zoo.training.samples import MASKED

# The load options that find a model within MODEL.
_ADDRESS_OPTIONS = ("revision", "subfolder", "gguf_file")
# The load options that do not apply to the run's own save, which holds their result.
_ORIGIN_OPTIONS = (*_ADDRESS_OPTIONS, "config", "generation_config")
# The load options that decide what a step learns, so that a run resumes only with the same.
_LEARNING_OPTIONS = ("quantize", "activations", "gguf_file", "config", "generation_config", "vision")
# The options by which each program chooses its records and its calls, and which no call would compare.
_AGREED_OPTIONS = ("batch_size", "seed", "epochs", "steps", "ignore", "dpo", "save_every", "eval_every")


def train(options: RunOptions) -> bool:
    """Take the steps that are left. Returns whether those were all, or else SIGTERM has stopped the run."""
    with joined_programs(LoadOptions(options.model, **options.load_options)) as programs:
        return _Run(options, programs).train()


def show_samples(options: RunOptions, count: int) -> None:
    """Print the first `count` samples, with their learnt tokens marked."""
    _Run(options, Programs()).show_samples(count)


class _Run:
    """The constructor reads and parses this replica's records, with no model."""

    def __init__(self, options: RunOptions, programs: Programs) -> None:
        self.options = options
        self._programs = programs
        with programs.together():
            self._file = file = RecordFile(options.data)
            eval_file = RecordFile(options.eval_data) if options.eval_data else None
            [(_, first_record)] = file.read([0])
            self._is_dpo = options.dpo or is_preference(first_record)
            if programs.rank == 0:
                checked_ignore(options.ignore, itertools.chain(file, eval_file or ()))
        flags = {f"--{name.replace('_', '-')}": getattr(options, name) for name in _AGREED_OPTIONS}
        files = {
            "the contents of DATA": file.digest,
            "the contents of --eval": eval_file and eval_file.digest,
        }
        programs.require_same(flags | files)

        self._total_steps = options.steps or options.epochs * math.ceil(len(file) / options.batch_size)
        batches = shuffled_batches(len(file), options.batch_size, options.seed)
        batches = itertools.islice(batches, self._total_steps)
        self._data = ReplicaData(file, batches, self._make_objective, programs)
        self._eval_data = None
        if eval_file:
            self._eval_data = ReplicaData(eval_file, [range(len(eval_file))], self._make_objective, programs)

    def _make_objective(self, records: Mapping[str, Any]) -> Objective:
        if self._is_dpo:
            beta = number("--beta", self.options.beta, zero=False)
            return DpoObjective(records, beta, self.options.ignore)
        return SupervisedObjective(records, self.options.ignore)

    def show_samples(self, count: int) -> None:
        objective = self._data.objective
        # Nothing is trained, so there is nothing to offload.
        with self._load_origin({**self.options.load_options, "offload": None}) as model:
            objective.tokenize(model)
            if not is_first_process():
                return
            named_samples = []
            for name, samples in zip(objective.names, objective.samples, strict=True):
                named_samples += [(name, sample) for sample in samples]
            for name, sample in named_samples[:count]:
                labels = sample["labels"]
                learnt = sum(label != MASKED for label in labels[1:])
                print(
                    f"{printable(name)}: {learnt} of {len(labels)} tokens are learnt, those between ⟦ and ⟧"
                )
                print(printable(model.marked_text(sample)), end="\n\n")

    def train(self) -> bool:
        """Go on from the start, or from the output folder's last save."""
        options = self.options
        folder = self._open_folder()
        load_options = dict(options.load_options, revision=folder.revision, trainable=True)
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
                self._prepare_data(reference)

        with self._load_latest(folder, load_options) as model:
            if not needs_separate_reference:
                self._prepare_data(model)
            optimizer = model.optimizer(
                lr=options.lr,
                weight_decay=options.weight_decay,
                frozen=options.freeze,
                schedule=partial(lr_factor, warmup=options.warmup, total_steps=self._total_steps),
                resume=options.output if folder.has_save else None,
            )
            loop = TrainingLoop(
                options, self._programs, self._data, self._eval_data, model, optimizer, folder
            )
            if not loop.run():
                return False

        if is_first_process():
            result = "adapter" if options.lora else "model"
            steps = optimizer.steps + optimizer.skipped
            skipped = f", of which {optimizer.skipped} were skipped" if optimizer.skipped else ""
            print(f"{options.output} holds the {result} after {steps} steps{skipped}")
        return True

    def _open_folder(self) -> RunFolder:
        options = self.options
        # These need every record, so one program computes them for all.
        digests = data_digests(self._file) if self._programs.rank == 0 else None
        whole_digest, contents_digest = self._programs.first_of(digests)
        settings = {
            "data_digest": whole_digest if self._is_dpo else contents_digest,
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
        address_options = {name: options.load_options.get(name) for name in _ADDRESS_OPTIONS}
        with self._programs.together():
            if self._is_dpo and isinstance(options.lora, str):
                settings["reference_adapter"] = model_identity(options.lora)
            folder = RunFolder(
                options.output, Address(options.model, **address_options), settings, options.resume
            )
        if len(self._programs.merged({folder.has_save}, operator.or_)) > 1:
            raise ValueError(
                f"only some hosts have the save in {folder.path}; copy that folder to every host"
            )
        return folder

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

    def _prepare_data(self, model: Model) -> None:
        """Make the samples of both files. Under DPO, `model` also scores them as the reference."""
        for data in filter(None, [self._data, self._eval_data]):
            data.prepare(model)
            if isinstance(data.objective, DpoObjective):
                data.objective.score_reference(model, self.options.microbatch_tokens)
