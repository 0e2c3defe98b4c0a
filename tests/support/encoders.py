"""Tiny encoders with a tokenizer, and sentence-transformers folders made of them."""

import json
import string
from functools import cache

import torch
import transformers

from tests.support.tiny import assert_close, new_folder, random_model, saved
from zoo.models import registry

VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_letters, *string.digits, *'é,:"']
VOCABULARY += [f"##{letter}" for letter in string.ascii_lowercase]
# Each letter is a token, so with [CLS] and [SEP] these have 3, 20, 2 and 15 tokens.
TEXTS = ["a", "the moon pulls at seas", "", "Tides [SEP] Rise up a"]
_OWN_FIELDS = {
    "distilbert": {"hidden_dim": 51},
    "modernbert": {
        "intermediate_size": 51,
        "local_attention": 6,
        "global_attn_every_n_layers": 2,
        "cls_token_id": None,
        "sep_token_id": None,
    },
}


def encoder(model_type="bert", auto=transformers.AutoModel, **fields):
    usual = {"pad_token_id": 1} | _OWN_FIELDS.get(model_type, {"intermediate_size": 51})
    return random_model(model_type, auto, **usual | fields)


def with_tokenizer(model, **options):
    folder = saved(model).folder
    vocabulary = {token: index for index, token in enumerate(VOCABULARY)}
    transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False, **options).save_pretrained(folder)
    return folder


@cache
def backbone():
    return with_tokenizer(encoder())


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def old_folder(*modules, nested=False, text=None, model=None, **settings):
    """A folder as early sentence-transformers releases saved it. A module is its name and its config."""
    root, path = new_folder(), "0_Transformer" if nested else ""
    with_tokenizer(model or encoder()).rename(root / path)
    write_json(root / path / "sentence_bert_config.json", {"max_seq_length": 8} | (text or {}))
    write_json(root / "config_sentence_transformers.json", settings)
    listed = [("Transformer", path)]
    for index, (name, config) in enumerate(modules or [mean_pooling()], 1):
        listed.append((name, f"{index}_{name}"))
        write_json(root / listed[-1][1] / "config.json", config)
        if name == "Dense":
            shape, generator = (
                (config["out_features"], config["in_features"]),
                torch.Generator().manual_seed(0),
            )
            weight = torch.randn(shape, generator=generator) / 8
            weights = {"linear.weight": weight, "linear.bias": weight[:, 0].clone()}
            torch.save(weights, root / listed[-1][1] / "pytorch_model.bin")
    entries = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{name}"}
        for index, (name, path) in enumerate(listed)
    ]
    write_json(root / "modules.json", entries)
    return root


def mean_pooling(**fields):
    return "Pooling", {"word_embedding_dimension": 48, "pooling_mode_mean_tokens": True} | fields


ENCODERS = [family.model_type for family in registry.families() if "generate" not in family.tasks]
DISTINCT = [kind for kind in ENCODERS if kind != "xlm-roberta"]
TYPED = {"input_ids": [4, 5, 1, 7, 8], "token_type_ids": [0, 0, 1, 1, 1]}
SEQUENCES = transformers.AutoModelForSequenceClassification


def with_gradient(model, prompt):
    inputs = prompt if isinstance(prompt, dict) else {"input_ids": prompt}
    return model(**{key: torch.as_tensor(value)[None] for key, value in inputs.items()})[0][0]


def check_training(model, reference, **options):
    # No padding id, whose rows transformers leaves out of the gradient.
    samples = [
        {"input_ids": [9, 3, 9]},
        TYPED | {"input_ids": [4, 5, 6, 7, 8]},
        {"input_ids": [*range(2, 22)]},
    ]
    optimizer = model.optimizer(torch.optim.SGD, lr=0.01)
    model.forward_backward(samples, loss=lambda out, sample: out.values[0].square().sum(), **options)
    optimizer.step()
    for sample in samples:
        with_gradient(reference, sample).square().sum().backward()
    for name, weight in reference.named_parameters():
        assert_close(model.get_weight(name), weight.detach() - 0.01 * weight.grad)
