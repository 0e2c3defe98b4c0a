"""Encoders and bidirectional decoders, against transformers."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

from tests.support import matrix
from tests.support.encoders import (
    DISTINCT,
    ENCODERS,
    SEQUENCES,
    TYPED,
    check_training,
    encoder,
    with_gradient,
)
from tests.support.families import LLAMA
from tests.support.tiny import assert_close, random_model, random_prompts, saved

# 6 heads over 3 layers, and widths that do not divide.
LAYOUTS = [(1, 1), (2, 2), (4, 1)]
# The padding id is 1, which RoBERTa's positions skip wherever it stands.
PROMPTS = [*random_prompts(1, 37), [1, 5, 1, 1, 9, 1], [7, 8, 9]]
TOKENS = transformers.AutoModelForTokenClassification


run = torch.no_grad()(with_gradient)


def each(kinds, quick=("bert", "roberta")):
    return [matrix.run(kind, quick=kind in quick) for kind in kinds]


def check_states(model, reference, prompts=(*PROMPTS, TYPED)):
    for (states,), prompt in zip(model.hidden_states(prompts, layers=[-1]), prompts, strict=True):
        assert_close(states, run(reference.base_model, prompt))


@pytest.mark.parametrize(("tp", "pp"), [matrix.run(*at, quick=at != (4, 1)) for at in LAYOUTS])
@pytest.mark.parametrize("kind", ENCODERS)
def test_a_backbone_matches_transformers(load, kind, tp, pp):
    tiny = saved(encoder(kind))
    model = load(tiny.folder, tp, pp)
    assert model.task == "embed"
    check_states(model, tiny.model)


@pytest.mark.parametrize(
    "fields",
    [
        {"is_decoder": True},
        {"hidden_act": "relu", "layer_norm_eps": 0.1},
        {"pad_token_id": 0},
        {"pad_token_id": 5},
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_config_switches_are_honoured(load, kind, fields):
    tiny = saved(encoder(kind, **fields))
    embedded = {"inputs_embeds": torch.randn(4, 48, generator=torch.Generator().manual_seed(0))}
    check_states(load(tiny.folder, kernels="torch"), tiny.model, [*PROMPTS, embedded])


@pytest.mark.parametrize(
    "fields",
    [{"position_embedding_type": "relative_key"}, {"add_cross_attention": True}, {"is_causal": True}],
)
def test_config_switches_that_are_not_built_are_refused(load, fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        load(saved(encoder()).folder, config=fields)


@pytest.mark.parametrize("auto", [transformers.AutoModelForMaskedLM, SEQUENCES, TOKENS])
@pytest.mark.parametrize("kind", each(ENCODERS))
def test_the_backbone_under_any_head_embeds(load, kind, auto):
    tiny = saved(encoder(kind, auto))
    check_states(load(tiny.folder, task="embed"), tiny.model)


def test_old_tensor_names_and_buffers_load(load):
    tiny = saved(encoder("bert", transformers.AutoModelForPreTraining))
    file = tiny.folder / "model.safetensors"
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor.clone()
        for name, tensor in load_file(file).items()
    }
    save_file(old | {"bert.embeddings.position_ids": torch.arange(128)[None]}, file)
    check_states(load(tiny.folder), tiny.model)


@pytest.mark.parametrize(("tp", "pp"), [matrix.run(1, 1, quick=False), (2, 2)])
@pytest.mark.parametrize("kind", ENCODERS)
def test_classifiers_match_transformers(load, kind, tp, pp):
    prompts = [*PROMPTS, TYPED]
    tiny = saved(encoder(kind, SEQUENCES, num_labels=3))
    assert_close(load(tiny.folder, tp, pp).score(prompts), torch.stack([run(tiny.model, p) for p in prompts]))
    tiny = saved(encoder(kind, TOKENS, num_labels=3))
    assert_close(load(tiny.folder, tp, pp).values(prompts), [run(tiny.model, p) for p in prompts])


@pytest.mark.parametrize("auto", [transformers.AutoModel, transformers.AutoModelForMaskedLM, TOKENS])
@pytest.mark.parametrize("kind", each(DISTINCT))
def test_a_fresh_head_keeps_the_backbone_and_can_be_saved(load, tmp_path, kind, auto):
    tiny = saved(encoder(kind, auto))
    model = load(tiny.folder, new_head=5)
    check_states(model, tiny.model)
    model.save(tmp_path)
    reference = (TOKENS if auto is TOKENS else SEQUENCES).from_pretrained(tmp_path)
    scores = torch.stack([run(reference, prompt).view(-1, 5)[0] for prompt in PROMPTS])
    assert_close(model.score(PROMPTS), scores)
    assert_close(load(tmp_path).score(PROMPTS), scores)


@pytest.mark.parametrize("kind", DISTINCT)
def test_a_training_step_matches_transformers(load, kind):
    tiny = saved(encoder(kind, SEQUENCES, num_labels=3))
    check_training(load(tiny.folder, 2, 2, trainable=True), tiny.model)


@pytest.mark.slow
@pytest.mark.parametrize(("tp", "pp"), [(1, 1), (4, 1), (1, 3)])
@pytest.mark.parametrize("kind", ["modernbert", "mpnet"])
def test_training_in_small_checkpointed_batches(load, kind, tp, pp):
    tiny = saved(encoder(kind, SEQUENCES, num_labels=3))
    model = load(tiny.folder, tp, pp, trainable=True)
    check_training(model, tiny.model, microbatch_tokens=8, activation_checkpointing=True)


def test_modernbert_may_classify_the_mean_state_and_have_biases(load):
    biases = dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], True)
    fields = {"classifier_pooling": "mean", "classifier_activation": "silu", "num_labels": 3}
    tiny = saved(encoder("modernbert", SEQUENCES, **biases | fields))
    model, scores = load(tiny.folder, 2, trainable=True), [run(tiny.model, ids) for ids in PROMPTS]
    assert_close(model.score(PROMPTS), torch.stack(scores))
    assert_close(model.values(PROMPTS)[1], scores[1].expand(37, 3))
    check_training(model, tiny.model)


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("kind", ["modernbert", "mpnet"])
def test_windows_and_buckets_hold_at_every_distance(load, kind, kernels):
    tiny = saved(encoder(kind, max_position_embeddings=302))
    check_states(load(tiny.folder, kernels=kernels), tiny.model, [[7] * 300, *random_prompts(300, 5)])


@pytest.mark.parametrize("kind", each(ENCODERS, quick=()))
def test_a_name_alone_gives_a_small_encoder(load, kind):
    with pytest.warns(UserWarning, match="random") as caught:
        whole, split = load(kind), load(kind, 3)
    assert len(caught) == 2
    assert_close(split.embed(PROMPTS), whole.embed(PROMPTS))


@pytest.mark.parametrize("kind", each(ENCODERS, quick=()))
def test_sixteen_bits_stay_close(load, kind):
    folder = saved(encoder(kind)).folder
    similarity = (load(folder, 1, 2, dtype="bfloat16").embed(PROMPTS) * load(folder).embed(PROMPTS)).sum(1)
    assert similarity.min() > 0.999


def test_scoring_needs_a_stored_head_and_an_encoder_cannot_generate(load):
    folder = saved(encoder()).folder
    with pytest.raises(ValueError, match="no value head"):
        load(folder, task="value")
    with pytest.raises(ValueError, match="'generate'"):
        load(folder, task="generate")


@pytest.mark.parametrize("kind", ["roberta", "mpnet"])
def test_the_limit_leaves_out_the_offset_positions(load, kind):
    tiny = saved(encoder(kind))
    model = load(tiny.folder)
    check_states(model, tiny.model, [[7] * 126])
    with pytest.raises(ValueError, match="127 tokens, past the limit of 126"):
        model.embed([[7] * 127])


@pytest.mark.parametrize(
    ("types", "message"), [([0, 2], "from 0 to 1, not 2"), ([0, -1], "not -1"), ([1], "1 token_type_ids")]
)
def test_bad_token_types_are_refused(load, types, message):
    with pytest.raises(ValueError, match=message):
        load(saved(encoder()).folder).embed([{"input_ids": [4, 5], "token_type_ids": types}])


@pytest.mark.parametrize(("tp", "pp"), LAYOUTS)
def test_a_decoder_that_is_not_causal_sees_ahead(load, tp, pp):
    tiny = saved(random_model("llama", transformers.AutoModel, **LLAMA, is_causal=False))
    model = load(tiny.folder, tp, pp, pooling="mean")
    assert_close(
        model.embed(PROMPTS), F.normalize(torch.stack([run(tiny.model, p).mean(0) for p in PROMPTS]))
    )
    (one,), (other,) = model.hidden_states([[3, 4, 5], [3, 4, 6]], layers=[-1])
    assert (one[0] - other[0]).abs().max() > 0.01
