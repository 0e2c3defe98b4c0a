"""A model computes what its reference does: transformers, or the code that its folder names."""

import json
import re
import shutil

import pytest
import torch
import transformers

import zoo
from tests.models.vision import support as vision
from tests.support.families import LLAMA, tiny
from tests.support.rewritten import respelt
from tests.support.tiny import Tiny, assert_close, new_folder, random_model, random_prompts, saved
from zoo.checkpoint.config.model_code import ModelCode

pytestmark = pytest.mark.filterwarnings("error::UserWarning:zoo")

(IDS,) = random_prompts(20)
OWN_CODE = {"auto_map": {"AutoModelForCausalLM": "modeling_own.Own"}}
MIXED = {"sliding_window": 4, "layer_types": ["full_attention", "sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def logits(load, folder, **options):
    return load(folder, kernels="torch", **options).logits([IDS])[0]


def differs(first, second):
    return (first - second).abs().max() > 1e-3


def with_code(reference, text, **fields):
    folder = respelt(reference, **OWN_CODE | fields)
    (folder / "modeling_own.py").write_text(text)
    return folder


@pytest.fixture(scope="module")
def half_rotated():
    """A Llama whose config says to turn half of each head, and the logits if that is followed."""
    reference = saved(random_model("llama", **LLAMA, partial_rotary_factor=0.5))
    # GLM turns a part of each head, but pairs neighbouring columns, and fuses gate and up.
    glm = random_model("glm", **LLAMA, head_dim=8, attention_bias=False, rms_norm_eps=1e-6)
    weights = dict(reference.model.state_dict())
    for name in list(weights):
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weights[name] = weights[name].unflatten(0, (-1, 8))[:, [0, 2, 1, 3, 4, 5, 6, 7]].flatten(0, 1)
        elif "gate_proj" in name:
            parts = [weights.pop(name), weights.pop(name.replace("gate_", "up_"))]
            weights[name.replace("gate_", "gate_up_")] = torch.cat(parts)
    glm.load_state_dict(weights)
    followed = Tiny(None, glm).logits(IDS)
    assert differs(followed, reference.logits(IDS))
    return reference, followed


@pytest.mark.parametrize(
    ("model_type", "fields", "name"),
    [
        ("qwen2", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"use_logn_attn": True, "seq_length": 4}, "use_logn_attn"),
        ("phi3", MIXED, "layer_types"),
        ("mixtral", MIXED | {"intermediate_size": 16}, "layer_types"),
        ("starcoder2", MIXED, "layer_types"),
        ("qwen3_moe", MIXED | EXPERTS | {"use_sliding_window": True}, "layer_types"),
    ],
)
def test_a_field_that_transformers_ignores_is_followed_only_when_it_is_named(load, model_type, fields, name):
    reference = saved(random_model(model_type, **LLAMA | fields, head_dim=8))
    assert_close(logits(load, reference.folder), reference.logits(IDS))
    assert differs(logits(load, reference.folder, config={name: fields[name]}), reference.logits(IDS))


@pytest.mark.parametrize(
    ("case", "text"),
    [
        ("gemma3", {"final_logit_softcapping": 2.0}),
        ("llava", {"model_type": "cohere"}),
        ("llava", {"model_type": "granite", "logits_scaling": 4.0}),
        ("mistral3", {"model_type": "gemma2", "sliding_window": 64, "final_logit_softcapping": 2.0}),
    ],
)
def test_the_text_models_head_is_left_out_where_transformers_leaves_it_out(load, case, text):
    sizes = vision.CONFIGS[case] | {"text_config": vision.CONFIGS[case]["text_config"] | text}
    config = transformers.AutoConfig.for_model(case, **json.loads(json.dumps(sizes)))
    reference = saved(
        transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    )
    ids = [token % 50 + 10 for token in IDS]
    plain = load(reference.folder, kernels="torch").logits([ids])[0]
    assert_close(plain, reference.logits(ids))
    follows = {"zoo_follows": ["logit_scale", "logits_scaling", "final_logit_softcapping"]}
    assert differs(load(reference.folder, kernels="torch", config=follows).logits([ids])[0], plain)


def test_a_save_reloads_as_it_ran(load, half_rotated):
    reference, followed = half_rotated
    whole = transformers.AutoConfig.from_pretrained(reference.folder)
    for config, expected in (
        (None, reference.logits(IDS)),
        (whole, reference.logits(IDS)),
        ({"zoo_follows": ["partial_rotary_factor"]}, followed),
        ({"partial_rotary_factor": 0.5}, followed),
    ):
        model = load(reference.folder, config=config, kernels="torch")
        model.save(folder := new_folder())
        assert_close(model.logits([IDS])[0], expected)
        assert_close(logits(load, folder), expected)
    for config in ({"partial_rotary_factor": None}, {"zoo_follows": None}):
        assert_close(logits(load, folder, config=config), reference.logits(IDS))
    with pytest.raises(ValueError, match="zoo_follows is \\['layer_typs'\\]"):
        zoo.plan(folder, config={"zoo_follows": ["layer_typs"]})


def test_an_adapter_comes_back_with_the_field_that_it_was_trained_with(load, half_rotated):
    reference, followed = half_rotated
    load(reference.folder, config={"partial_rotary_factor": 0.5}, lora={"r": 2}).save(folder := new_folder())
    assert_close(logits(load, folder), followed)


def test_a_save_from_when_zoo_followed_every_field_still_follows_it(load, half_rotated):
    reference, followed = half_rotated
    folder = respelt(reference, zoo_save_version=1, torch_dtype="float32")
    assert_close(logits(load, folder), followed)
    # transformers has ignored the field while it held the model.
    transformers.AutoModelForCausalLM.from_pretrained(folder).save_pretrained(again := new_folder())
    assert_close(logits(load, again), reference.logits(IDS))


def test_the_folders_own_code_decides_whether_such_a_field_is_followed(load, half_rotated):
    reference, followed = half_rotated
    reading = with_code(reference, "dim = config.head_dim * config.partial_rotary_factor")
    assert_close(logits(load, reading), followed)
    assert_close(logits(load, reading, config={"auto_map": None}), reference.logits(IDS))
    assert_close(logits(load, with_code(reference, "dim = config.head_dim")), reference.logits(IDS))
    assert_close(logits(load, respelt(reference, **OWN_CODE)), followed)
    tokenizer_only = respelt(reference, auto_map={"AutoTokenizer": ["words.Words", None]})
    assert_close(logits(load, tokenizer_only), reference.logits(IDS))


def test_an_unread_field_is_refused_only_if_the_folders_own_code_reads_it(load):
    reference = tiny("llama")
    text = "from .layers import Scaled\nraise SystemExit('never run')  # config.leftover"
    folder = with_code(reference, text, scale_emb=12, leftover=3, mup={"width": 2})
    (folder / "layers.py").write_text("x = embed(ids) * self.config.scale_emb * widths(**config.mup)")
    dropping = {"scale_emb": None, "mup": None}
    for call in (load, zoo.plan):
        with pytest.raises(
            ValueError, match=f"scale_emb, mup, which .* own code .*{re.escape(str(dropping))}"
        ):
            call(folder)
    model = load(folder, config=dropping)
    model.save(again := new_folder())
    assert_close(logits(load, again), reference.logits(IDS))
    shutil.copy(folder / "config.json", bare := respelt(reference))
    assert_close(logits(load, bare), reference.logits(IDS))


def test_the_advice_drops_a_field_of_a_section():
    reference = vision.tiny("llava")
    text = json.loads((reference.folder / "config.json").read_text())["text_config"] | {"scale_depth": 1.4}
    folder = with_code(reference, "config.scale_depth", text_config=text)
    dropping = {"text_config": {"scale_depth": None}}
    with pytest.raises(ValueError, match=re.escape(f"config={dropping}")):
        zoo.plan(folder)
    assert zoo.plan(folder, config=dropping) == zoo.plan(folder, config={"scale_depth": None})


@pytest.mark.parametrize(
    ("text", "is_read"),
    [
        ("y = x * self.config.gain", True),
        ("def layer(c):\n  return c.gain", True),
        ("y = getattr(config, 'gain', 1.0)", True),
        ("class OwnConfig:\n  @property\n  def scale(self):\n    return self.gain", True),
        ("this is ( no Python, but it has gain", True),
        ("# config.gain\n'''The gain is unused.'''\ny = config.gain_of_head", False),
        ("self.gain = 2\ny = self.gain\nconfig.gain = 3", False),
        ("class OwnConfig:\n  def __init__(self, gain=1):\n    self.gain = kwargs.get('gain', gain)", False),
    ],
)
def test_what_counts_as_reading_a_field(text, is_read):
    assert ModelCode([text]).reads("gain") == is_read


def test_a_switch_is_passed_over_only_where_it_is_off_as_by_default():
    text = "class OwnConfig:\n  def __init__(self, post_norm=False, use_rope=True): ...\n"
    text += "config.post_norm, config.use_rope, layer.bias"
    assert zoo.plan(with_code(tiny("llama"), text, post_norm=False, bias=True)).ranks
    for fields in ({"post_norm": True}, {"use_rope": False}):
        with pytest.raises(ValueError, match=f"the config has {next(iter(fields))}, which"):
            zoo.plan(with_code(tiny("llama"), text, **fields))


YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 512, "rope_theta": 50.0}


@pytest.mark.parametrize(
    ("case", "null", "absent"),
    [
        ("llama", {"is_causal": None}, {}),
        ("llama", {"rope_parameters": YARN | {"truncate": None}}, {"rope_parameters": YARN}),
        ("deepseek_v3", {"rope_interleave": None}, {}),
    ],
)
def test_a_null_switches_off_what_transformers_switches_off(load, case, null, absent):
    folder = respelt(tiny(case), **null)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    with torch.no_grad():
        expected = model.model(torch.tensor([IDS])).last_hidden_state[0]

    def states(folder, **options):
        return load(folder, kernels="torch", task="embed", **options).hidden_states([IDS])[0][-1]

    assert_close(states(folder), expected)
    usual = states(respelt(tiny(case), **absent))
    assert differs(usual, expected)
    dropped = "truncate" if absent else next(iter(null))
    assert_close(states(folder, config={dropped: None}), usual)


def test_a_misspelt_generation_config_is_refused(load):
    folder = respelt(tiny("llama"))
    (folder / "generation_config.json").write_text('{"eos_token_id": 2, "leftover": 1}')
    for name, advice in (("temprature", "temperature may be meant"), ("presence", "zoo follows")):
        with pytest.raises(ValueError, match=f"generation_config= sets {name}, .*{advice}"):
            load(folder, generation_config={name: 0.5})
    with pytest.raises(ValueError, match="config= sets eos_token_id.*generation_config="):
        load(folder, config={"eos_token_id": 5})
    changes = {"eos_token_id": 5, "leftover": None, "max_new_tokens": 2}
    model = load(folder, config={"eos_token_id": 5}, generation_config=changes)
    assert model.generate([IDS], ignore_eos=True)[0].token_ids == tiny("llama").greedy(IDS, 2)


@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ({"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]}, "an encoder-decoder model"),
        ({"model_type": "whisper"}, "an encoder-decoder model"),
        ({"model_type": "own", "is_encoder_decoder": True}, "an encoder-decoder model"),
        ({"model_type": "wav2vec2"}, "a model of audio"),
        ({"model_type": "vit"}, "a model of images alone"),
        ({"model_type": "gptj"}, None),
    ],
)
def test_only_a_model_that_can_be_added_is_sent_to_the_guide(tmp_path, fields, kind):
    (tmp_path / "config.json").write_text(json.dumps(fields))
    with pytest.raises(ValueError, match=kind or "not registered") as refusal:
        zoo.plan(tmp_path)
    assert ("adding-a-family" in str(refusal.value)) == (kind is None)


def test_max_length_limits_a_prompt_and_its_output_together(load):
    folder = respelt(tiny("llama"), max_length=20)  # what transformers 4 wrote for "unset"
    assert len(load(folder).generate([IDS])[0].token_ids) == 128 - len(IDS)
    (folder / "generation_config.json").write_text('{"max_length": 23}')
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(torch.tensor([IDS]))
    model = load(folder)
    assert IDS + model.generate([IDS])[0].token_ids == expected[0].tolist()
    assert len(model.generate([IDS], max_tokens=5)[0].token_ids) == 5
    with pytest.raises(ValueError, match="max_length=23; pass max_tokens="):
        model.generate([IDS + IDS])
