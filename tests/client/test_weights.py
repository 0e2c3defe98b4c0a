import itertools
import json
import os
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.support.families import CASES, LLAMA, sampled, tiny
from tests.support.tiny import assert_close, random_model, random_prompts, randomize, saved

IDS = random_prompts(40)[0]
TIED = "llama/tied-biased"


def stored(folder):
    return {name: t for file in folder.glob("model*.safetensors") for name, t in load_file(file).items()}


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def retrained(case):
    """The reference of `case` with other weights."""
    model = tiny(case).model
    return saved(randomize(type(model)(model.config), seed=7))


@pytest.mark.parametrize("case", sampled(CASES))
def test_weights_come_back_bit_for_bit_under_their_own_names(load, tmp_path, case):
    model = load(tiny(case).folder, 2, 2)
    expected = {name: t for name, t in stored(tiny(case).folder).items() if "inv_freq" not in name}
    assert_same_bits({name: model.get_weight(name) for name in expected}, expected)
    model.save(tmp_path)
    assert_same_bits(stored(tmp_path), expected)
    assert_close(load(tmp_path).logits([IDS])[0], tiny(case).logits(IDS))


@pytest.mark.parametrize("case", [TIED, "gpt2", "opt/post-norm-projected", "mixtral", "qwen3_moe", "phi3"])
def test_a_state_dict_pushed_in_parts_gives_a_fresh_loads_results(load, tmp_path, case):
    model, new = load(tiny(case).folder, 2, 2), retrained(case)
    model.generate([IDS], max_tokens=6)
    pairs = list(new.model.state_dict().items())
    model.update_weights(pairs[::2])
    model.update_weights(iter(pairs[1::2]))
    assert model.generate([IDS], max_tokens=6)[0].token_ids == new.greedy(IDS, 6)
    assert_close(model.logits([IDS])[0], new.logits(IDS))
    model.save(tmp_path, shard_bytes=30_000)
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same_bits(opened.state_dict(), new.model.state_dict())


@pytest.mark.parametrize(
    ("pair", "cause"),
    [
        (("model.norm.wieght", torch.ones(48)), "'model.norm.wieght'.*nearest is model.norm.weight"),
        (("model.norm.weight", torch.ones(47)), r"\[47\].*\[48\]"),
        (("model.norm.weight", [1.0] * 48), "tensor"),
        (("lm_head.weight", torch.ones(101, 48)), "one weight"),
        (("embed_tokens.weight", torch.zeros(101, 48)), "twice"),
    ],
)
def test_a_bad_update_changes_nothing(load, pair, cause):
    model = load(tiny(TIED).folder, 2, 2)
    with pytest.raises(ValueError, match=cause):
        model.update_weights([("model.embed_tokens.weight", torch.zeros(101, 48)), pair])
    assert_close(model.logits([IDS])[0], tiny(TIED).logits(IDS))


def test_the_model_shares_no_memory_with_the_caller(load):
    model, name = load(tiny("llama").folder, kernels="torch"), "lm_head.weight"
    given = model.get_weight(name)
    model.update_weights({name: given})
    given.zero_()
    model.get_weight(name).zero_()
    assert_close(model.logits([IDS])[0], tiny("llama").logits(IDS))


@pytest.mark.parametrize("case", ["llama", TIED])
def test_a_draft_model_can_take_its_targets_embedding_and_head(load, case):
    target, draft = retrained(case), load(tiny(case).folder, 2, 2)
    draft.set_embed_and_head(*load(target.folder).get_embed_and_head())
    expected = [target.model.get_input_embeddings().weight, target.model.get_output_embeddings().weight]
    assert_same_bits(list(draft.get_embed_and_head()), expected)


def test_a_save_can_change_the_dtype_and_keeps_what_goes_with_the_weights(load, tmp_path):
    source = shutil.copytree(tiny("llama").folder, tmp_path / "source")
    (source / "generation_config.json").write_text('{"eos_token_id": [2, 7]}')
    (source / "chat_template.jinja").write_text("{{ messages }}")
    load(source, task="embed").save(tmp_path / "embedder")
    assert_same_bits(stored(tmp_path / "embedder"), stored(source))
    load(source, 2, 2).save(tmp_path / "half", dtype="bfloat16")
    assert_same_bits(stored(tmp_path / "half"), {name: t.bfloat16() for name, t in stored(source).items()})
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "half").dtype == torch.bfloat16
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "half").eos_token_id == [2, 7]
    assert (tmp_path / "half/chat_template.jinja").read_text() == "{{ messages }}"


def test_a_saved_config_has_rotary_in_the_old_spelling_too(load, tmp_path):
    rope = {"rope_type": "linear", "factor": 2.0}
    source = saved(random_model("llama", **LLAMA, rope_parameters=rope | {"rope_theta": 500000.0}))
    load(source.folder).save(tmp_path)
    fields = json.loads((tmp_path / "config.json").read_text())
    assert (fields["rope_theta"], fields["rope_scaling"]) == (500000, rope)
    assert (
        transformers.AutoConfig.from_pretrained(tmp_path).rope_parameters
        == source.model.config.rope_parameters
    )


@pytest.mark.filterwarnings("ignore:.*weights are random")
@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma3_text"])
def test_random_weights_save_as_a_checkpoint(load, tmp_path, name):
    model = load(name, config={})
    model.save(tmp_path)
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    assert_close(model.logits([IDS])[0], opened(torch.tensor([IDS])).logits[0])


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), list(itertools.product([60_000, 10**9], repeat=2)))
def test_a_save_that_stops_at_any_point_leaves_one_whole_checkpoint(
    load, tmp_path, monkeypatch, before, after
):
    old, new = tiny("llama"), retrained("llama")
    old_model, new_model = load(old.folder), load(new.folder)
    (tmp_path / "notes.txt").write_text("the user's own")
    for allowed in itertools.count():
        old_model.save(tmp_path, shard_bytes=before)
        steps = itertools.count()

        def until_stopped(change, steps=steps, allowed=allowed):
            def guarded(*args, **options):
                if next(steps) >= allowed:
                    raise KeyboardInterrupt
                return change(*args, **options)

            return guarded

        with monkeypatch.context() as patch:
            for name in ("replace", "unlink"):
                patch.setattr(os, name, until_stopped(getattr(os, name)))
            try:
                new_model.save(tmp_path, shard_bytes=after)
                break
            except KeyboardInterrupt:
                pass
        ours = load(tmp_path).logits([IDS])[0]
        theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(torch.tensor([IDS])).logits[0]
        for logits in (ours, theirs):
            assert any(torch.allclose(logits, each.logits(IDS), atol=1e-4) for each in (old, new))
    assert_same_bits(stored(tmp_path), stored(new.folder))
    assert [path.name for path in tmp_path.iterdir() if not path.name.endswith(("json", "tensors"))] == [
        "notes.txt"
    ]


def test_a_folder_that_cannot_be_written_is_an_error_and_the_model_lives_on(load, tmp_path):
    (tmp_path / "file").touch()
    model = load(tiny("llama").folder, 2, 2)
    with pytest.raises(OSError, match="file"):
        model.save(tmp_path / "file" / "folder")
    assert_close(model.logits([IDS])[0], tiny("llama").logits(IDS))
