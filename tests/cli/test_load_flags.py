"""Every command takes every load option, from their one definition."""

import inspect
import json
from dataclasses import fields

import pytest
import typer

import zoo
from tests.support.command import run_zoo
from tests.support.families import tiny
from zoo.cli import COMMANDS, app
from zoo.core.load_options import LoadOptions

WITH_FLAGS = [option.name for option in fields(LoadOptions) if option.metadata]


class Loaded(Exception):
    """Ends a command at its call of `zoo.load`, with that call's options."""


@pytest.fixture
def options_of(monkeypatch):
    def load(arch, **options):
        raise Loaded(options)

    def options_of(*arguments):
        with pytest.raises(Loaded) as loaded:
            run_zoo(*arguments)
        return loaded.value.args[0]

    monkeypatch.setattr(zoo, "load", load)
    return options_of


def test_load_and_plan_take_the_same_options_and_all_but_a_process_group_have_flags():
    parameters = inspect.signature(zoo.load).parameters
    planned = inspect.signature(zoo.plan).parameters
    assert list(parameters.values()) == list(planned.values())[: len(parameters)]
    assert parameters.keys() - WITH_FLAGS == {"arch", "group", "_workers"}


@pytest.mark.parametrize("command", COMMANDS)
def test_no_command_lacks_a_flag(command):
    flags = {flag for option in typer.main.get_command(app).commands[command].params for flag in option.opts}
    assert {"--" + name.replace("_", "-") for name in WITH_FLAGS} <= flags


@pytest.mark.parametrize("command", [[], ["list"], *([name] for name in COMMANDS)], ids=str)
def test_h_is_help(command):
    status, printed, _ = run_zoo(*command, "-h")
    assert (status, printed) == run_zoo(*command, "--help")[:2] and "Usage:" in printed


@pytest.mark.parametrize(
    "command",
    [["generate", "m", "a"], ["chat", "m"], ["serve", "m", "--port", 0]],
    ids=lambda words: words[0],
)
def test_flags_reach_the_load_as_its_options(options_of, command):
    flags = [
        "--device",
        "cpu, cpu",
        "--dp",
        2,
        "--max-sequences",
        3,
        "--cache-bytes",
        "2MiB",
        "--memory",
        500,
    ]
    flags += ["--config", '{"a": null}', "--generation-config", '{"top_k": 1}', "--timeout", 1.5]
    flags += ["--no-prefix-cache", "--exact", "--no-progress", "--lora"]
    assert options_of(*command, *flags) == {
        "device": ["cpu", "cpu"],
        "dp": 2,
        "max_sequences": 3,
        "cache_bytes": 2 * 2**20,
        "memory": 500,
        "config": {"a": None},
        "generation_config": {"top_k": 1},
        "timeout": 1.5,
        "prefix_cache": False,
        "exact": True,
        "progress": False,
        "lora": {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"},
    }


@pytest.mark.parametrize("text", ["4,12,14", "4, 12, 14", "[4, 12, 14]", "4 12 14"])
def test_lists_are_read_as_people_type_them(options_of, text):
    flags = ["--layers", text, "--memory", "8GB, 1 GiB,auto", "--cache-bytes", '["1MB", 20, "3kB"]']
    assert options_of("generate", "m", "a", *flags) == {
        "layers": [4, 12, 14],
        "memory": [8 * 10**9, 2**30, None],
        "cache_bytes": [10**6, 20, 3000],
    }


def test_a_commands_own_flag_takes_the_place_of_a_load_option(options_of):
    assert options_of("generate", "m", "a", "--seed", 1, "--adapter", "False") == {"adapter": False}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate", "m", "a", "--config", "{"], "--config is not JSON"),
        (["generate", "m", "a", "--cache-bytes", "lots"], "--cache-bytes must be a size"),
        (["verify", "m", "--quantize", "int8"], "zoo verify cannot take --quantize: both sides compute in"),
        (["serve", "m", "--engine", "vllm", "--dp", 2], "--dp is not an option of vLLM's engine"),
        (["serve", "m", "--engine", "vllm", "--layers", "1,2"], "--layers is not an option of vLLM's"),
        (["serve", "m", "--engine", "vllm", "--cp", 2], "--cp is not an option of vLLM's engine"),
        (["serve", "m", "--engine", "vllm", "--expert-parallel", 2], "--expert-parallel is not an option"),
        (["serve", "m", "--engine", "vllm", "--offload", "optimizer"], "--offload is not an option"),
        (["serve", "m", "--engine", "vllm", "--pipeline", "interleaved"], "--pipeline is not an option"),
    ],
)
def test_a_flag_that_cannot_be_followed_is_refused_by_name(arguments, cause):
    status, _, complaint = run_zoo(*arguments)
    assert status == 1 and cause in complaint


def test_a_misspelt_option_is_named_with_the_nearest():
    with pytest.raises(
        TypeError, match="load.. got an unexpected keyword argument 'dtpye'; did you mean 'dtype'"
    ):
        zoo.load("llama", dtpye="float32")


def test_the_plan_command_follows_the_options_that_bear_on_memory():
    def first_rank(*flags):
        (layout,) = json.loads(run_zoo("plan", tiny("llama").folder, "--json", *flags)[1])["layouts"]
        return layout["ranks"][0]

    usual = first_rank()
    assert first_rank("--max-sequences", 1)["working"]["sampler"] < usual["working"]["sampler"]
    assert first_rank("--chunk-tokens", 16)["working"]["activations"] < usual["working"]["activations"]
    assert first_rank("--config", '{"num_hidden_layers": 1}')["layers"] == [0, 1] != usual["layers"]
    assert first_rank("--device", "cpu")["working"]["libraries"] == 0 < usual["working"]["libraries"]
