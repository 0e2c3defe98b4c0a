"""`zoo.Model`. Each method passes its call to the part of `zoo/client/` that owns the state for it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NoReturn, Self, Unpack

import torch
from torch import Tensor, nn, optim

from loaders.saving.shard_files import SHARD_BYTES
from zoo.api.plan import plan_of
from zoo.checkpoint.checkpoint import Checkpoint
from zoo.checkpoint.saving.files import SavedFiles
from zoo.checkpoint.saving.stored_weights import StoredWeights
from zoo.client.adapters import AdapterName, Adapters
from zoo.client.client import Client
from zoo.client.generation.generator import Generator
from zoo.client.generation.options import ChatOptions, SamplingOptions
from zoo.client.generation.output import Output
from zoo.client.generation.request import Request
from zoo.client.kv_scales import KvScales
from zoo.client.prompt_formats import PromptFormats
from zoo.client.saver import Saver
from zoo.client.scoring.calibration import write_calibrated_scales
from zoo.client.scoring.embedder import Embedder
from zoo.client.scoring.passes import Passes
from zoo.client.scoring.scorer import Scorer
from zoo.client.trace import Trace, tracing
from zoo.client.training.optimizer import Optimizer, Optimizers
from zoo.client.training.trainer import Trainer
from zoo.client.weights.update import NamedTensors
from zoo.client.weights.weights import Weights
from zoo.core.defaults import calls_with_usual_defaults
from zoo.core.load_options import Name
from zoo.core.rank_options import RankOptions
from zoo.data.labels.marked_text import marked_text
from zoo.definition.blueprint import Blueprint
from zoo.planning.plan import Plan
from zoo.rank import training
from zoo.text.messages import Messages
from zoo.text.prompts import Prompts, listed
from zoo.training.losses import LossFunction

if TYPE_CHECKING:
    from zoo.server.server import Server


@calls_with_usual_defaults
class Model:
    """A loaded model, wherever its ranks run. `zoo.load` makes one, and any thread may call it."""

    def __init__(
        self,
        client: Client,
        checkpoint: Checkpoint,
        blueprint: Blueprint,
        options: RankOptions,
        *,
        formats: PromptFormats,
        stored_weights: StoredWeights,
        kv_scales: KvScales,
        saved_files: SavedFiles,
        pooling: str | None,
        draft: Blueprint | None,
    ) -> None:
        # What the model was made from. zoo's own tools read these, which are not part of the interface.
        self.checkpoint = checkpoint
        self.blueprint = blueprint
        self.prompt_reader = formats.default.reader
        self.generation_fields = formats.generation

        if options.fp8_cache:
            kv_scales.send_to_ranks(client, options.max_length)
        self._client = client
        self._make_plan = cache(partial(plan_of, blueprint, options, draft))
        self._adapters = Adapters(client, checkpoint, blueprint, formats, options.trainable)
        self._passes = Passes(client, self._adapters, blueprint.layout, options.pass_tokens)
        self._embedder = Embedder(self._passes, self._adapters, checkpoint, blueprint, pooling)
        self._scorer = Scorer(self._passes, self._adapters, checkpoint, blueprint)
        self._weights = Weights(client, blueprint, stored_weights, kv_scales, options)
        self._generator = Generator(client, self._adapters, blueprint, options)
        self._trainer = Trainer(client, self._adapters, formats, blueprint, options.trainable)
        self._optimizers = Optimizers(client, blueprint, stored_weights)
        self._saver = Saver(client, checkpoint, blueprint, self._weights, saved_files, options.trainable)

    # The model itself

    @property
    def task(self) -> str:
        return self.blueprint.task.name

    @property
    def dtype(self) -> torch.dtype:
        """What the model computes in."""
        return self.blueprint.dtype

    @property
    def max_length(self) -> int:
        return self.prompt_reader.max_length

    @property
    def plan(self) -> Plan:
        """What each rank holds, as `zoo.plan` gives it, with the layers as they were loaded."""
        return self._make_plan()

    @property
    def pids(self) -> list[int]:
        """The process of each rank."""
        return list(self._client.ranks.pids)

    @property
    def tokenizer(self) -> Any:
        """The transformers tokenizer, or the nearest thing for a bare vocabulary. None without either."""
        return self.prompt_reader.tokenizer.backend if self.prompt_reader.has_tokenizer else None

    def tokenize(self, prompts: Prompts) -> list[list[int]]:
        """Each text's token ids, however many they are."""
        texts = listed(prompts)
        if not all(isinstance(text, str) for text in texts):
            raise ValueError(f"tokenize takes a text or a list of texts, not {prompts!r:.80}")
        return self.prompt_reader.tokenizer.encode(texts) if texts else []

    def trace(self, path: Name | None = None) -> AbstractContextManager[Trace]:
        """Record each rank's work and waits during a `with` block. See docs/schedules.md.

        When the block ends, the trace has its `idle_share`, and `path` is a file that Perfetto opens.
        """
        return tracing(self._client, self.blueprint.layout, path)

    def close(self) -> None:
        """Give back the model's memory and end its workers. Unfinished requests fail.

        It first waits for a save in the background, and raises that save's error if nobody has seen it.
        """
        failure = self._saver.finish_background()
        self._client.close()
        if failure:
            raise failure

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<zoo model {self.checkpoint.name!r}: {self.task}, {self.dtype}, {self.blueprint.layout}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a model cannot be copied or sent to its ranks, so a loss function must not call it")

    # Generation

    def generate(self, prompts: Prompts, **options: Unpack[SamplingOptions]) -> list[Output]:
        """`n` outputs for each prompt in turn. Options default to the checkpoint's generation config."""
        return self._generator.generate(prompts, options)

    def chat(self, messages: Messages | Sequence[Messages], **options: Unpack[ChatOptions]) -> list[Output]:
        """The assistant's next turn, for one conversation or for each of a list of them."""
        return self._generator.chat(messages, options)

    def stream(self, prompt: Any, **options: Unpack[ChatOptions]) -> Iterator[str]:
        """Pieces of text as they come, for one prompt or one conversation."""
        return self._generator.stream(prompt, options)

    def submit(self, prompt: Any, **options: Unpack[ChatOptions]) -> Request:
        """Start on one prompt or one conversation, and return at once. See docs/requests.md."""
        return self._generator.submit(prompt, options)

    def follow(self) -> None:
        """Among launched ranks, make the calls that rank 0 makes, until it closes the model or follows too.

        On rank 0, and where the caller is not a launched rank, it waits for the submitted requests.
        """
        self._generator.follow()

    def stats(self) -> dict[str, int]:
        """Counts since loading, and the requests that are `running` and `waiting` now."""
        return self._generator.stats()

    def release_cache(self) -> None:
        """Give back the KV cache's memory until it is next needed."""
        self._generator.release_cache()

    def serve(
        self,
        *,
        host: str = "127.0.0.1",
        port: int = 8000,
        name: str | None = None,
        api_key: str | None = None,
        no_key: bool = False,
        allow_host: str | Sequence[str] = (),
        max_queue: int = 1024,
        drain_seconds: float = 25.0,
    ) -> "Server":
        """Start an OpenAI-compatible server in a thread, and return it. See docs/serving.md.

        Port 0 is any free one. `api_key` defaults to the environment's ZOO_API_KEY. Without a key, a
        `host` that others can reach needs `no_key`, and loopback answers to local names and `allow_host`.
        """
        # Imported here, so that only those who serve wait for the web libraries.
        from zoo.server.served_model import ServedModel
        from zoo.server.start import start_server

        served = ServedModel(
            self._client, self.blueprint, self._adapters, self._generator, self._scorer, self._embedder
        )
        return start_server(
            served,
            host=host,
            port=port,
            name=str(self.checkpoint.name) if name is None else name,
            api_key=api_key,
            no_key=no_key,
            allow_host=allow_host,
            max_queue=max_queue,
            drain_seconds=drain_seconds,
        )

    # Scoring and embedding

    def logits(self, prompts: Prompts, *, adapter: AdapterName = None) -> list[Tensor]:
        """Float32 `[length, vocabulary]` for each prompt."""
        return self._scorer.logits(prompts, adapter)

    def logprobs(
        self,
        prompts: Prompts,
        *,
        temperature: float = 1.0,
        top: int | None = None,
        adapter: AdapterName = None,
    ) -> list[Any]:
        """Float32 `[length - 1]` for each prompt: the log-prob of each token given those before it.

        With `top`, a `TopLogprobs` for each prompt.
        """
        return self._scorer.logprobs(prompts, temperature, top, adapter)

    def loglikelihoods(
        self, pairs: Sequence[tuple[Sequence[int], Sequence[int]]], *, adapter: AdapterName = None
    ) -> list[tuple[float, bool]]:
        """For each context and continuation, as ids: the latter's log-prob, and whether greedy would give it.

        The head runs only on the continuation. A pair may have one token more than `max_length`.
        """
        return self._scorer.loglikelihoods(pairs, adapter)

    def hidden_states(
        self, prompts: Prompts, *, layers: Sequence[int] | None = None, adapter: AdapterName = None
    ) -> list[list[Tensor]]:
        """For each prompt, `[length, width]` for each of `layers`, which are all by default.

        They are numbered as in transformers: 0 is the embedding's output, i is layer i's input, and the
        number of layers, or -1, is the last layer's output after the final norm. In a model with several
        residual streams, these lie side by side in all but that last one.
        """
        return self._scorer.hidden_states(prompts, layers, adapter)

    def values(self, prompts: Prompts, *, adapter: AdapterName = None) -> list[Tensor]:
        """Float32 `[length, labels]` for each prompt."""
        return self._scorer.values(prompts, adapter)

    def score(
        self,
        prompts: Prompts,
        *,
        prompt_name: str | None = None,
        truncate: bool | int | None = None,
        skip_padding: bool = True,
        adapter: AdapterName = None,
    ) -> Tensor:
        """Float32 `[prompts, labels]`: the value of each prompt's last token, or an encoder's pooled token.

        A prompt may be a pair of texts. No activation is applied. As in transformers, the last token is the
        last that is not the config's `pad_token_id`, unless `skip_padding=False`. See `embed` for the rest.
        """
        return self._scorer.score(
            prompts, prompt_name=prompt_name, truncate=truncate, skip_padding=skip_padding, adapter=adapter
        )

    def embed(
        self,
        prompts: Prompts,
        *,
        prompt_name: str | None = None,
        prefix: str | None = None,
        dimensions: int | None = None,
        truncate: bool | int | None = None,
        names: Sequence[str] | None = None,
        allow_empty: bool = False,
        adapter: AdapterName = None,
    ) -> Tensor:
        """Float32 `[prompts, width]`: of unit length, or else as a sentence-transformers folder says.

        Each text follows `prefix`, or the folder's prompt `prompt_name`. `dimensions` keeps that many leading
        values. `truncate` is whether to cut long prompts, or the number of tokens to cut them to.
        Errors call the prompts by `names`. With `allow_empty`, a blank text that has no tokens gives zeros.
        """
        return self._embedder.embed(
            prompts,
            prompt_name=prompt_name,
            prefix=prefix,
            dimensions=dimensions,
            truncate=truncate,
            names=names,
            allow_empty=allow_empty,
            adapter=adapter,
        )

    def calibrate(self, prompts: Prompts, file: Name) -> None:
        """Write the JSON file that `kv_scales=` takes, from the largest keys and values of `prompts`."""
        checked = self.prompt_reader.read(prompts)
        model_type = self.checkpoint.model_type
        write_calibrated_scales(self._client, self._passes, self.blueprint, model_type, checked, file)

    # Training

    def samples(
        self,
        records: Iterable[Mapping[str, Any]] | Name,
        *,
        names: Sequence[str] | None = None,
        grouped: bool = False,
        ignore: Iterable[str] = (),
    ) -> list[Any]:
        """Records, or a JSON file of them, as samples for `forward_backward`. See docs/training-data.md.

        A record may give several samples; if `grouped`, each gives a list. Errors call records by `names`.
        A part that cannot be learnt, such as an image, is refused unless `ignore` names it.
        From now on a trainable model stops at the token that the samples end their answers with.
        """
        return self._trainer.samples(records, names, grouped, ignore)

    def marked_text(self, sample: Mapping[str, Any]) -> str:
        """A sample's text, special tokens included, with what is learnt between ⟦ and ⟧."""
        return marked_text(sample, self.prompt_reader)

    def optimizer(
        self,
        kind: type[optim.Optimizer] = optim.AdamW,
        *,
        groups: Mapping[str, Mapping[str, Any]] | None = None,
        frozen: str | Iterable[str] = (),
        schedule: Callable[[int], float] | None = None,
        scheduler: Callable[[optim.Optimizer], Any] | None = None,
        resume: Name | None = None,
        **options: Any,
    ) -> Optimizer:
        """An optimizer of the class `kind`, in place of any earlier one. See docs/training.md.

        `frozen` and the keys of `groups` are regular expressions, searched for in the checkpoint's names.
        """
        self._trainer.require_trainable("optimizer")
        return self._optimizers.new(
            kind, options, groups=groups, frozen=frozen, schedule=schedule, scheduler=scheduler, resume=resume
        )

    def forward_backward(
        self,
        samples: Iterable[Any],
        *,
        loss: LossFunction | None = None,
        microbatch_tokens: int = 4096,
        temperature: float = 1.0,
        scale: float = 1.0,
        activation_checkpointing: bool = False,
        dropout: float = 0.0,
        seed: int = 0,
        router_loss: float | str | None = None,
        local: bool = False,
        adapter: bool | None = None,
        backward: bool = True,
    ) -> float:
        """Returns the samples' loss, and adds `scale` times its gradients to those that the model holds."""
        return self._trainer.forward_backward(
            samples,
            loss=loss,
            microbatch_tokens=microbatch_tokens,
            temperature=temperature,
            scale=scale,
            activation_checkpointing=activation_checkpointing,
            dropout=dropout,
            seed=seed,
            router_loss=router_loss,
            local=local,
            adapter=adapter,
            backward=backward,
        )

    def evaluate(self, samples: Iterable[Any], **options: Any) -> float:
        """`forward_backward` with no backward pass."""
        return self.forward_backward(samples, backward=False, **options)

    @property
    def metrics(self) -> Mapping[str, float]:
        """The sums from this thread's last `forward_backward` or `evaluate`."""
        return self._trainer.last_call.metrics

    @property
    def outputs(self) -> Sequence[Mapping[str, Tensor]]:
        """The tensors in each sample's metrics, from this thread's last `forward_backward` or `evaluate`."""
        return self._trainer.last_call.outputs

    @property
    def expert_load(self) -> Mapping[str, Tensor]:
        """Each layer's tokens by expert, from this thread's last `forward_backward` or `evaluate`."""
        return self._trainer.last_call.expert_load

    def get_gradient(self, name: str) -> Tensor | None:
        """The whole gradient since the last step, shaped as `get_weight(name)`. None if there is none."""
        self._trainer.require_trainable("get_gradient")
        return self._weights.gather(training.gradient, name)

    # Weights and adapters

    @property
    def module(self) -> nn.Module:
        """This rank's part of the model, where the caller is itself a rank.

        The next call follows an edit to it, or refuses the edit. See docs/blocks.md.
        """
        return self._weights.module()

    def get_weight(self, name: str) -> Tensor:
        """The whole tensor, under the name and in the shape that it has in the checkpoint."""
        return self._weights.get(name)

    def update_weights(self, pairs: NamedTensors) -> None:
        """Replace some or all weights, or none if any name or shape is wrong. Cached prefixes are dropped.

        DTensors are gathered, so every rank of their mesh must make the call.
        """
        self._weights.update(pairs)

    def get_embed_and_head(self) -> tuple[Tensor, Tensor]:
        """The token embedding and the output head, each `[vocabulary, width]`, for a draft model to share."""
        embedding_name, head_name = self._weights.embedding_and_head_names("get_embed_and_head")
        return self.get_weight(embedding_name), self.get_weight(head_name)

    def set_embed_and_head(self, embedding: Tensor, head: Tensor) -> None:
        embedding_name, head_name = self._weights.embedding_and_head_names("set_embed_and_head")
        self.update_weights([(embedding_name, embedding), (head_name, head)])

    def save(
        self,
        folder: Name,
        *,
        optimizer: Optimizer | None = None,
        dtype: Any = None,
        shard_bytes: int = SHARD_BYTES,
        merge: bool = False,
        overwrite: bool = False,
        wait: bool = True,
    ) -> Future[None] | None:
        """Write a checkpoint that transformers opens. An interrupted save leaves an earlier one whole.

        A quantised model keeps its format, unless `dtype` is given, it is GGUF, or an adapter was merged
        into it. With `lora=` it writes a PEFT folder, or with `merge` the model with the adapter in it.
        It replaces only a model like itself, unless `overwrite` lets it delete whatever the folder holds.

        With `wait=False` it returns a future once the ranks hold a snapshot, and writes in the background.
        The next save and `close` wait for that. See docs/weights.md.
        """
        if optimizer is not None:
            self._optimizers.require_savable(optimizer)
        return self._saver.save(
            folder,
            with_optimizer=optimizer is not None,
            dtype=dtype,
            shard_bytes=shard_bytes,
            merge=merge,
            overwrite=overwrite,
            wait=wait,
        )

    @property
    def adapters(self) -> list[str]:
        """The names of the adapters that have been added."""
        return list(self._adapters.live)

    def add_adapter(self, name: str, folder: Name) -> None:
        """Load a PEFT folder or Hub id, for the calls that pass `adapter=name`. See docs/lora.md."""
        self._adapters.add(name, folder)

    def remove_adapter(self, name: str) -> None:
        """Give back an adapter's memory. No unfinished request may be using it."""
        self._adapters.remove(name)
