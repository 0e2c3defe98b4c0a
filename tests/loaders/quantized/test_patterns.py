"""Finding a layer among a quantization_config's names and patterns, however many there are."""

import gc
import re
import sys
from fnmatch import fnmatchcase

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loaders.quantized import format_of
from loaders.quantized.patterns import Modules, Patterns, spellings
from tests.support.quantized import RECIPES

NUMBERS = st.sampled_from(["1", "2", "12", "21", "121"])
LAYERS = st.builds("model.layers.{}.mlp.experts.{}.w{}".format, NUMBERS, NUMBERS, NUMBERS)
WORDS = st.sampled_from(["model", "layers", "mlp", "experts", "w", "1", "2", "12", "."])


def joined(*signs):
    return st.lists(st.lists(WORDS | st.sampled_from(signs), max_size=6).map("".join), max_size=5)


def first(matches):
    return next((index for index, match in enumerate(matches) if match), None)


@given(
    LAYERS,
    joined(".*", ".*", ".*", r"\.", "$", "|", "1?", "2*", r"\d{1}", "[12]"),
    joined("*", "*", "?", "[12]"),
)
def test_the_index_finds_what_trying_every_pattern_finds(layer, regexes, globs):
    names = spellings(layer)
    regexes = [f".*{regex}" for regex in regexes]
    globs = [f"*{glob}*" for glob in globs]
    assert Patterns.of_regexes(regexes).first_match(names) == first(
        any(re.match(regex, name) for name in names) for regex in regexes
    )
    assert Patterns.of_globs(globs).first_match(names) == first(
        any(fnmatchcase(name, glob) for name in names) for glob in globs
    )


def test_a_module_holds_the_layers_within_it_and_no_namesakes():
    modules = Modules(["layers.1.mlp", "gate", "model.language_model.layers.2"])
    held = ["model.layers.1.mlp.up_proj", "model.layers.1.block_sparse_moe.w1", "model.layers.2.self_attn"]
    others = ["model.layers.11.mlp.up_proj", "model.layers.3.mlp.gate_proj", "model.layers.1.self_attn"]
    assert [modules.include(spellings(name)) for name in held + others] == [True] * 3 + [False] * 3


def calls(function):
    """How many functions it calls, those written in C too."""
    events = []
    earlier = sys.getprofile()
    gc.disable()  # a collection would add the calls of its callbacks, of which Hypothesis has one
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        function()
    finally:
        sys.setprofile(earlier)
        gc.enable()
    return events.count("call") + events.count("c_call")


MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8"}


@pytest.mark.parametrize(
    ("config", "skipping"),
    [
        (RECIPES["fp8/block"].config, lambda names: {"modules_to_not_convert": names}),
        (RECIPES["awq"].config, lambda names: {"modules_to_not_convert": names}),
        ({"quant_method": "mxfp4"}, lambda names: {"modules_to_not_convert": names}),
        (RECIPES["bitsandbytes/fp4"].config, lambda names: {"llm_int8_skip_modules": names}),
        (MODELOPT, lambda names: {"ignore": [f"{name}*" for name in names]}),
        (RECIPES["compressed/packed"].config, lambda names: {"ignore": names}),
        (RECIPES["compressed/packed"].config, lambda names: {"ignore": [f"re:{name}$" for name in names]}),
        (RECIPES["gptq"].config, lambda names: {"dynamic": {f"-:{re.escape(name)}": {} for name in names}}),
    ],
)
def test_the_work_for_an_expert_does_not_grow_with_the_layers_that_are_skipped(config, skipping):
    def name(layer, expert):
        return f"model.layers.{layer}.mlp.experts.{expert}.up_proj"

    def is_quantized(form, layer):
        return form.covers(layer) and form.scheme(layer) is not None

    work = []
    for side in (1, 30):
        names = [name(layer, expert) for layer in range(10, 10 + side) for expert in range(10, 10 + side)]
        form = format_of(config | skipping(names))
        assert not is_quantized(form, names[-1])
        assert is_quantized(form, name(10, 77))
        work.append(calls(lambda form=form: is_quantized(form, name(10, 77))))
    assert work[0] == work[1] < 300
