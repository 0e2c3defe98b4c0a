"""A loaded model's part on one rank."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from weakref import WeakSet

import torch
from torch import Tensor, nn

from loaders.tensors.kv_scales import Scales
from loaders.tensors.load import load_weights, push_slices
from loaders.tensors.sources import Source
from parallel.communicator import Refusal
from parallel.launch import Rank, Resident
from parallel.placement import Region
from zoo.blocks.attention.cached import CachedAttention
from zoo.checkpoint.drafts import DraftModel
from zoo.checkpoint.quantization import multiplies_integers
from zoo.core.rank_options import RankOptions
from zoo.core.state import stateful_blocks
from zoo.definition.blueprint import Blueprint
from zoo.definition.network import Network
from zoo.engine.engine import Engine
from zoo.engine.runner import Runner
from zoo.engine.speculation.model import ModelDrafter
from zoo.engine.stage import Stage
from zoo.engine.state.storage import Storage
from zoo.planning.plan import Planner, RankPlan
from zoo.rank.budget import MemoryReservation, agree_on_limits, pages_that_fit_now
from zoo.rank.drafters import draft_stage, new_drafter
from zoo.rank.edits import ModuleWatch
from zoo.rank.gpus import agree_on_kernels

_on_gpus: "WeakSet[Runtime]" = WeakSet()  # of this process


class Runtime(Resident):
    def __init__(self, rank: Rank, blueprint: Blueprint, options: RankOptions) -> None:
        self.rank, self.blueprint, self.options = rank, blueprint, options
        device = options.devices[rank.index]
        own_gpu = rank.own_gpu() if "cuda" in options.devices else None
        self.mesh = rank.mesh(blueprint.layout, own_gpu if own_gpu and device == "cuda" else device)
        kernels = agree_on_kernels(self.mesh, blueprint, options)
        network = blueprint.build(self.mesh, kernels)
        self.stage = Stage(network, kernels, self.mesh, blueprint.dtype)
        self.engine: Engine | None = None
        self._draft: tuple[Blueprint, Stage] | None = None
        self.weight_version = 0  # how many times the weights have changed
        self.adapter_slots: set[int] = set()
        self.watch: ModuleWatch | None = None  # where the caller is a rank, and so can reach `module`
        self._is_altered = False  # whether any rank's module has a hook, block or setting of the program's

    @property
    def module(self) -> Network:
        return self.stage.network

    @cached_property
    def plan(self) -> RankPlan:
        planner, mesh = Planner.of_load(self.blueprint, self.options), self.mesh
        return planner.rank(mesh.layout, mesh.world.rank)

    def on_device(self) -> AbstractContextManager:
        """Makes its GPU current, for this thread and this while only."""
        return torch.cuda.device(self.mesh.device) if self.options.on_gpu else nullcontext()

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Surrounds each call on the loaded model."""
        with self.on_device(), self.watch.during_call() if self.watch else nullcontext():
            yield

    def load(self, source: Source) -> None:
        """Read this rank's weights. Does not communicate."""
        load_network(self.module, self.blueprint, self.stage, source, self.options)

    def load_draft(self, draft: DraftModel) -> None:
        """Only the rank that samples holds it."""
        if self.stage.network.last and self.mesh.tp.rank == 0:
            stage = draft_stage(draft.blueprint, self.options, self.stage)
            load_network(
                stage.network, draft.blueprint, stage, draft.source, replace(self.options, activations=None)
            )
            draft.snapshot.check()
            self._draft = (draft.blueprint, stage)

    def start(self) -> None:
        """Called on every rank once all have their weights."""
        blueprint, options = self.blueprint, self.options
        self.mesh.tp.connect()
        if options.on_gpu:
            _on_gpus.add(self)
        if blueprint.task.name == "generate":
            storage = Storage(self.stage.network, blueprint.groups, blueprint.dtype, options.fp8_cache)
            limits = self.limits = agree_on_limits(blueprint, options, self.mesh, storage, self._all_claims())
            runner = Runner(self.stage, storage, limits, options.max_length, blueprint.family.vocabulary)
            if options.draft and runner.sampler:
                runner.drafter = new_drafter(runner, blueprint, options, self._draft)
            self.engine = Engine(self.rank, runner)

    def claims(self) -> MemoryReservation:
        drafter, working = self.engine and self.engine.runner.drafter, self.plan.working
        if not isinstance(drafter, ModelDrafter):
            return MemoryReservation(0, working.total)
        storage, limits = drafter.runner.storage, drafter.limits
        cache = limits.pages * storage.page_bytes + limits.slots * storage.slot_bytes
        return MemoryReservation(
            cache if storage.slots is None else 0, working.total + working.graphs + working.sampler
        )

    def fit_cache(self) -> None:
        """Size a GPU's cache for what is free as it is about to be allocated. Every rank must ask at once."""
        assert self.engine is not None
        options, storage = self.options, self.engine.runner.storage
        if options.on_gpu and not options.cache_bytes and storage.slots is None:
            claims = self._all_claims()
            self.engine.resize(
                pages_that_fit_now(self.limits, options.max_length, self.mesh, storage, claims)
            )

    def _all_claims(self) -> MemoryReservation:
        if self.options.cache_bytes:
            return MemoryReservation()
        each = [runtime.claims() for runtime in list(_on_gpus) if runtime.mesh.device == self.mesh.device]
        # They take turns with one allocator, so the working memory of one serves all.
        return MemoryReservation(
            sum(own.certain for own in each), max((own.working for own in each), default=0)
        )

    def release_graphs(self) -> None:
        self.stage.kernels.release_graphs()

    def close(self) -> None:
        _on_gpus.discard(self)
        self.release_graphs()
        if self.engine and self.options.on_gpu:
            self.engine.runner.release()  # the program may still hold the module, and through it the cache

    def weights_changed(self) -> None:
        self.weight_version += 1
        if self.engine:
            self.engine.forget()

    def serving(self) -> Stage:
        """The stage for inference, with the current weights. Every rank must ask at once."""
        if self.watch:
            self._follow_edits(self.watch)
        return self.stage

    def _follow_edits(self, watch: ModuleWatch) -> None:
        """Drop what the program's edits to any rank's module have made stale."""
        found = self.mesh.world.all_gather_objects(watch.find_edits(self.weight_version))
        if any(edits.changed_values for edits in found):
            self.weights_changed()
        watch.weight_version = self.weight_version
        alterations = [edits.alteration for edits in found if edits.alteration]
        if alterations and watch.has_copy:
            problem = f"{alterations[0]} is not as it was loaded, but this call runs on a copy that lacks it"
            advice = "undo that edit, or make it on a model that is loaded without trainable=True and lora="
            raise Refusal(ValueError(f"{problem}; {advice}"))
        if self.engine and self._is_altered != bool(alterations):
            # The program's own code may give another result at any time, so nothing of it is kept.
            self._is_altered = bool(alterations)
            self.engine.set_reuse(
                prefixes=self.options.prefix_cache and not self._is_altered, steps=not self._is_altered
            )

    @contextmanager
    def weights(self) -> Iterator[nn.Module]:
        """The module, with weights that can be read. Every rank must ask at once."""
        yield self.module

    def lora_change(self, module: nn.Module) -> Tensor | None:
        """Within `weights`, what `lora=` adds to a module's local weight."""
        return None

    def update(self, slices: Mapping[Region, Tensor]) -> None:
        """Replace parts of the weights. Does not communicate."""
        try:
            push_slices(self.module, slices)
        finally:
            self.weights_changed()

    def set_kv_scales(self, scales: Scales) -> None:
        """Give the layers of an FP8 cache these scales. The others keep theirs."""
        if not self.options.fp8_cache:
            return
        for name, block in stateful_blocks(self.stage.network).items():
            if isinstance(block, CachedAttention):
                layer = self.blueprint.keys_layer(name)
                if layer not in scales and block.scales is not None:
                    continue
                pair = scales[layer][self.mesh.tp.rank] if layer in scales else (1.0, 1.0)
                own = torch.tensor(pair, dtype=torch.float32, device=self.mesh.device)
                block.scales = own if block.scales is None else block.scales.copy_(own)
        if self.engine:
            self.engine.forget()


def load_network(
    module: Network, blueprint: Blueprint, stage: Stage, source: Source, options: RankOptions
) -> None:
    if blueprint.is_quantized:
        from zoo.kernels.quantized import quantized_matrix

        integers = multiplies_integers(blueprint, options.activations, options.on_gpu, options.kernels)
        keep = partial(quantized_matrix, kernels=stage.kernels, dtype=blueprint.dtype, integers=integers)
        load_weights(module, source, stage.mesh.device, keep=keep)
    else:
        load_weights(module, source, stage.mesh.device)
