"""`embed` and `score`, against sentence-transformers."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.support.encoders import (
    TEXTS,
    backbone,
    encoder,
    mean_pooling,
    old_folder,
    with_tokenizer,
    write_json,
)
from tests.support.families import LLAMA, tiny
from tests.support.tiny import assert_close, new_folder, random_model, random_prompts, randomize

PAIRS = [("a b", "the moon pulls at seas"), ("why do tides rise", "moon"), ("a long query", "a long answer")]
PROMPTS = {"query": "q: ", "document": "Doc: "}
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


def expected(folder, texts=TEXTS, **options):
    return SentenceTransformer(str(folder), device="cpu").encode(texts, convert_to_tensor=True, **options)


def current_folder(*after, base=None, length=12, **settings):
    """A folder as the installed sentence-transformers saves it."""
    torch.manual_seed(0)
    first = modules.Transformer(str(base or backbone()), max_seq_length=length)
    model = SentenceTransformer(modules=[first, *map(randomize, after)], device="cpu", **settings)
    model.save(str(folder := new_folder()), create_model_card=False)
    return folder


def dense(**fields):
    return "Dense", {"in_features": 48, "out_features": 10} | fields


@pytest.mark.parametrize(("tp", "pp", "dp"), [(1, 1, 1), (2, 2, 1), (1, 1, 3)])
def test_a_short_and_a_truncated_text_in_one_batch(load, tp, pp, dp):
    folder = old_folder()
    assert_close(load(folder, tp, pp, dp=dp).embed(TEXTS), expected(folder))


OLD_FOLDERS = {
    "nested": lambda: old_folder(nested=True),
    "lowercase": lambda: old_folder(text={"do_lower_case": True, "max_seq_length": 30}),
    "no length": lambda: old_folder(text={"max_seq_length": None}),
    "flags": lambda: old_folder(mean_pooling(pooling_mode_lasttoken=True, pooling_mode_cls_token=True)),
    "no flags": lambda: old_folder(mean_pooling(pooling_mode_mean_tokens=False)),
    "pickled dense": lambda: old_folder(mean_pooling(), dense(), ("Normalize", {})),
    "default prompt": lambda: old_folder(prompts=PROMPTS, default_prompt_name="query"),
    "truncate_dim": lambda: old_folder(mean_pooling(), ("Normalize", {}), truncate_dim=7),
    "roberta": lambda: old_folder(model=encoder("xlm-roberta")),
    "decoder": lambda: old_folder(model=random_model("llama", **LLAMA)),
}


@pytest.mark.parametrize("case", OLD_FOLDERS)
def test_old_folders(load, case):
    folder = OLD_FOLDERS[case]()
    assert_close(load(folder).embed(TEXTS), expected(folder))


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_mode_with_prompts(load, include_prompt):
    folder = current_folder(modules.Pooling(48, MODES[::-1], include_prompt), prompts=PROMPTS)
    model = load(folder, 2)
    for name in (None, "query", "document"):
        assert_close(model.embed(TEXTS, prompt_name=name), expected(folder, prompt_name=name))
    assert_close(model.embed(TEXTS, prefix="it is "), expected(folder, prompt="it is "))


def test_the_modules_after_pooling(load):
    activations = ["Identity", "ReLU", "LeakyReLU", "GELU", "SiLU", "Mish", "Sigmoid"]
    folder = current_folder(
        modules.Pooling(48, ["mean", "max"]),
        modules.Dense(96, 20, bias=False, use_residual=True),
        modules.Normalize(),
        modules.Dropout(0.5),
        modules.LayerNorm(20),
        *(modules.Dense(20, 20, True, getattr(torch.nn, name)(), use_residual=True) for name in activations),
    )
    model = load(folder)
    assert_close(model.embed(TEXTS), expected(folder))
    assert_close(model.embed(TEXTS, dimensions=5), expected(folder, truncate_dim=5))
    assert model.embed([]).shape == (0, 20)


def test_a_tokenizer_that_keeps_the_end(load):
    folder = current_folder(modules.Pooling(48), base=with_tokenizer(encoder(), truncation_side="left"))
    assert_close(load(folder).embed(TEXTS), expected(folder))


@pytest.mark.parametrize("content", ["m.content", "m.content[0].text"])
def test_a_folder_that_puts_texts_through_its_chat_template(load, content):
    template = "{% for m in messages %}[CLS] {{ m.role[0] }} : {{ " + content + " }} , [SEP]{% endfor %}"
    base = with_tokenizer(random_model("llama", **LLAMA), chat_template=template)
    folder = current_folder(modules.Pooling(48, ["mean", "lasttoken"]), base=base, length=18, prompts=PROMPTS)
    for name in (None, "query"):
        assert_close(load(folder).embed(TEXTS, prompt_name=name), expected(folder, prompt_name=name))


@pytest.mark.parametrize("case", ["nested", "pickled dense"])
def test_a_saved_model_is_still_a_sentence_transformers_folder(load, tmp_path, case):
    folder = OLD_FOLDERS[case]()
    load(folder).save(tmp_path)
    assert_close(expected(tmp_path), expected(folder))
    assert_close(load(tmp_path).embed(TEXTS), expected(folder))


def test_options_override_the_folder(load):
    folder = old_folder(mean_pooling(), ("Normalize", {}), truncate_dim=7)
    model, peer = load(folder), SentenceTransformer(str(folder), device="cpu")
    options = {"convert_to_tensor": True, "truncate_dim": 9, "normalize_embeddings": True}
    assert_close(model.embed(TEXTS, dimensions=9), peer.encode(TEXTS, **options))
    peer.max_seq_length = 17
    assert_close(model.embed(TEXTS, dimensions=9, truncate=17), peer.encode(TEXTS, **options))
    peer[1].pooling_mode = "max"
    model = load(folder, pooling="max")
    assert_close(model.embed(TEXTS, dimensions=9, truncate=17), peer.encode(TEXTS, **options))


def test_ids_and_endless_texts_are_cut_like_any_text(load):
    model, tokenizer = load(old_folder()), transformers.AutoTokenizer.from_pretrained(backbone())
    text = TEXTS[1]
    prompts = [tokenizer(text)["input_ids"], tokenizer(text, return_tensors="pt"), text + " a" * 10**6]
    assert_close(model.embed(prompts), model.embed([text] * 3))


@pytest.mark.parametrize("model_type", ["bert", "llama"])
def test_without_modules_a_model_that_sees_both_ways_pools_the_mean(load, model_type):
    folder = backbone()
    if model_type == "llama":
        folder = with_tokenizer(random_model("llama", **LLAMA, is_causal=False))
    assert_close(load(folder).embed(TEXTS), expected(folder, normalize_embeddings=True))


@pytest.mark.parametrize("task", ["embed", "generate"])
@pytest.mark.parametrize("pooling", [None, "last", "mean", "cls", "max"])
def test_a_plain_decoder_gives_unit_vectors(load, task, pooling):
    reference, prompts = tiny("llama"), random_prompts(1, 7, 37)
    pool = {"mean": lambda x: x.mean(0), "cls": lambda x: x[0], "max": lambda x: x.amax(0)}
    with torch.no_grad():
        states = [reference.model.model(torch.tensor([ids]))[0][0] for ids in prompts]
    pooled = torch.stack([pool.get(pooling, lambda x: x[-1])(x) for x in states])
    model = load(reference.folder, task=task, pooling=pooling)
    assert_close(model.embed(prompts), F.normalize(pooled))
    assert_close(model.embed(prompts, dimensions=5), F.normalize(pooled[:, :5]))


def test_a_long_prompt_is_an_error_unless_it_may_be_cut(load):
    model, (ids,) = load(tiny("llama").folder, task="embed", max_length=10), random_prompts(11)
    with pytest.raises(ValueError, match="prompt 1 has 11 tokens, past the limit of 10"):
        model.embed([[1], ids])
    assert_close(model.embed([ids], truncate=True), model.embed([ids[:10]]))


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        (TEXTS, {"truncate": False}, "prompt 1 has 20 tokens, past the limit of 8"),
        (TEXTS, {"truncate": 2}, "no room"),
        (TEXTS, {"truncate": 129}, "from 1 to 128, not 129"),
        (TEXTS, {"truncate": "left"}, "not 'left'"),
        (TEXTS, {"dimensions": 49}, "from 1 to 48, not 49"),
        (TEXTS, {"dimensions": 0}, "not 0"),
        (TEXTS, {"prompt_name": "passage"}, "'query', 'document', not 'passage'"),
        (TEXTS, {"prompt_name": "query", "prefix": "q"}, "not both"),
        (TEXTS, {"prefix": "a b c d e f g h "}, "no tokens to pool"),
        (["a", [4, 5]], {"prompt_name": "query"}, "prompt 1 is not a text"),
        (["a", []], {}, "prompt 1 is empty"),
        (["a", None], {}, "prompt 1 must be"),
        (["a", "\ud800"], {}, "prompt 1 is not valid Unicode"),
    ],
)
def test_a_bad_request_is_named_and_the_model_lives_on(load, prompts, options, message):
    model = load(old_folder(mean_pooling(include_prompt=False), prompts=PROMPTS))
    with pytest.raises(ValueError, match=message):
        model.embed(prompts, **options)
    assert model.embed("a").shape == (1, 48)


def custom_module(index):
    types = [f"sentence_transformers.models.{name}" for name in ("Transformer", "Pooling")]
    types[index] = types[index].replace("sentence_transformers.models", "own_code")
    folder = old_folder()
    write_json(folder / "modules.json", [{"type": name, "path": ""} for name in types])
    return folder


REFUSED = {
    "LSTM": lambda: old_folder(("LSTM", {}), mean_pooling()),
    "own_code.Transformer": lambda: custom_module(0),
    "own_code.Pooling": lambda: custom_module(1),
    "one Pooling": lambda: old_folder(dense(), mean_pooling()),
    "median": lambda: old_folder(mean_pooling(pooling_mode="median")),
    "pooling_mode_median": lambda: old_folder(mean_pooling(pooling_mode_median=True)),
    "own_code.Tanh": lambda: old_folder(mean_pooling(), dense(activation_function="own_code.Tanh")),
    "Softmax": lambda: old_folder(mean_pooling(), dense(activation_function="torch.nn.Softmax")),
    "token_embeddings": lambda: old_folder(mean_pooling(), dense(module_input_name="token_embeddings")),
    "linear.weight": lambda: old_folder(mean_pooling(), dense(in_features=7)),
    "config_args": lambda: old_folder(text={"config_args": {"num_hidden_layers": 1}}),
    "fill-mask": lambda: old_folder(text={"transformer_task": "fill-mask"}),
    "max_seq_length": lambda: old_folder(text={"max_seq_length": "8"}),
    "default_prompt_name": lambda: old_folder(default_prompt_name="passage"),
    "SparseEncoder": lambda: old_folder(model_type="SparseEncoder"),
    "LogitScore": lambda: old_folder(("LogitScore", {}), model_type="CrossEncoder"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_followed_is_refused_by_name_at_load(load, name):
    folder = REFUSED[name]()
    with pytest.raises(OSError, match=name):
        load(folder)


def classifier():
    return with_tokenizer(encoder(auto=transformers.AutoModelForSequenceClassification, num_labels=1))


@pytest.mark.parametrize("call", ["embed", "score"])
def test_a_result_that_is_not_finite_is_an_error(load, call):
    model, name = load(classifier()), "bert.embeddings.word_embeddings.weight"
    model.update_weights({name: model.get_weight(name).index_fill(0, torch.tensor(9), torch.inf)})
    with pytest.raises(ValueError, match="prompt 1 is not finite"):
        getattr(model, call)([[4, 5], [4, 9]])


def logits(peer, pairs, **options):
    return peer.predict(pairs, activation_fn=torch.nn.Identity(), convert_to_tensor=True, **options)[:, None]


def test_a_cross_encoder_scores_pairs(load):
    folder = classifier()
    model, peer = load(folder, 2, 2, max_length=12), CrossEncoder(str(folder), device="cpu", max_length=12)
    with pytest.raises(ValueError, match="prompt 0 has 23 tokens, past the limit of 12"):
        model.score(PAIRS)
    assert_close(model.score(PAIRS, truncate=True), logits(peer, PAIRS))
    assert_close(model.score(("a", "b")), logits(peer, [("a", "b")]))
    assert_close(model.values([["a", "b"]])[0][:1], logits(peer, [("a", "b")]))
    assert model.score([]).shape == (0, 1)


def test_a_saved_cross_encoder_has_its_truncation_and_prompts(load):
    peer = CrossEncoder(str(classifier()), device="cpu", max_length=12, prompts=PROMPTS)
    peer.save(str(folder := new_folder()), create_model_card=False)
    for name in (None, "query"):
        assert_close(load(folder).score(PAIRS, prompt_name=name), logits(peer, PAIRS, prompt_name=name))


@pytest.mark.slow
def test_the_example_under_torchrun():
    from examples.embed import PASSAGES, QUERY

    folder = old_folder(text={"max_seq_length": 64})
    script = Path(__file__).parents[2] / "examples/embed.py"
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    done = subprocess.run([*launch, script, folder, "--tp", "2"], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    vectors = expected(folder, [QUERY, *PASSAGES])
    ranked = sorted(zip(F.cosine_similarity(vectors[:1], vectors[1:]).tolist(), PASSAGES, strict=True))[::-1]
    printed = [line.split(maxsplit=1) for line in done.stdout.splitlines()]
    assert [(float(value), text) for value, text in printed] == [
        (pytest.approx(value, abs=1e-4), text) for value, text in ranked
    ]


REAL_TEXTS = ["Tides", "Qu'est-ce qui cause les marées ? 潮汐 🌊", "", "The Moon pulls on the oceans. " * 90]


# Four stages do not divide 6 layers, nor four ranks the vocabulary.
@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "tp", "pp"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", 1, 4),
        pytest.param("intfloat/e5-small-v2", 4, 1, marks=pytest.mark.slow),
    ],
)
def test_real_embedders(load, name, tp, pp):
    assert_close(load(name, tp, pp).embed(REAL_TEXTS), expected(name, REAL_TEXTS))


@pytest.mark.hub
def test_a_real_cross_encoder(load):
    name, pairs = "cross-encoder/ms-marco-MiniLM-L6-v2", [("What causes tides?", text) for text in REAL_TEXTS]
    scores = load(name, 1, 4).score(pairs, truncate=True)
    assert_close(scores[:, 0], CrossEncoder(name, device="cpu").predict(pairs, convert_to_tensor=True))
