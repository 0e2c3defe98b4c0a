"""What `verify` compares with: the checkpoint in transformers, in float32 and with eager attention."""

import importlib.util
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from loaders.formats import transformers as transformers_format
from loaders.names import unwrapped
from zoo.checkpoint.checkpoint import Checkpoint


def reference_class(checkpoint: Checkpoint) -> Any:
    kind = getattr(transformers, checkpoint.architecture, None)
    if kind is None or checkpoint.format is not transformers_format:
        raise ValueError(f"transformers cannot read this {checkpoint.architecture}, so there is no reference")
    if checkpoint.adapter and not importlib.util.find_spec("peft"):
        raise ValueError("the reference for an adapter is PEFT, which is not installed: pip install peft")
    return kind


def load_reference(checkpoint: Checkpoint, kind: Any, labels: int | None) -> Any:
    """The model in transformers, under PEFT if it has an adapter, whose head may have `labels` of its own."""
    assert checkpoint.folder is not None
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    if not checkpoint.adapter:
        return kind.from_pretrained(checkpoint.folder, **options).eval()
    from peft import PeftModel

    if labels:
        options |= {"num_labels": labels, "ignore_mismatched_sizes": True}
    # transformers would itself apply an adapter that lies beside the model, so it is shown the rest.
    with tempfile.TemporaryDirectory(prefix="zoo-") as bare:
        for path in checkpoint.folder.iterdir():
            if not path.name.startswith("adapter_"):
                Path(bare, path.name).symlink_to(path)
        base = kind.from_pretrained(bare, **options)
    if base.config.get_text_config().vocab_size != checkpoint.family.vocabulary:
        base.resize_token_embeddings(checkpoint.family.vocabulary, mean_resizing=False)
    # An adapter for feature extraction was made on the backbone alone. PEFT changes it in place.
    outer = tuple(f"{name}." for name, _ in base.named_children())
    is_outer = all(unwrapped(name).startswith(outer) for name in checkpoint.adapter.stored.tensors)
    PeftModel.from_pretrained(base if is_outer else base.base_model, checkpoint.adapter.folder.path)
    return base.eval()


def logits_in_one_pass(reference: Any, ids: Tensor, tokens: Sequence[int]) -> Tensor:
    """The logits from which each of `tokens` follows the prompt `ids` and the tokens before it."""
    whole = torch.cat([ids, ids.new_tensor([tokens[:-1]])], 1)
    return reference(whole, use_cache=False, logits_to_keep=len(tokens)).logits[0, -len(tokens) :]


def logits_step_by_step(reference: Any, inputs: Mapping[str, Tensor], tokens: Sequence[int]) -> Tensor:
    """The same through the reference's own cache, for a prompt that one longer pass would read otherwise."""
    length = inputs["input_ids"].shape[1]
    reference.generation_config = transformers.GenerationConfig()  # the checkpoint's could end it early
    result = reference.generate(
        **inputs,
        max_new_tokens=len(tokens),
        prefix_allowed_tokens_fn=lambda _, ids: [tokens[len(ids) - length]],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.cat(result.logits)


def sentence_vectors(folder: Path, texts: Sequence[str]) -> Tensor:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(folder), device="cpu", model_kwargs={"dtype": torch.float32})
    return model.encode(list(texts), convert_to_tensor=True)
