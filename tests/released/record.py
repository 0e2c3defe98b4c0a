"""Records what a release offers and stores: `python -m tests.released.record NAME`, run on that release.

It records the documented names, the commands and flags, the fields of a plan, and files with what they
compute. Defaults, sampled tokens and a plan's figures may change between releases, so it leaves them out.
The files that the release stored in the folder NAME beside this file are never changed afterwards.
"""

import inspect
import json
import pkgutil
import re
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import typer

import zoo
import zoo.blocks
import zoo.kernels.fused
from zoo.cli import app

# What the manual offers besides the `__all__` of `zoo`, `zoo.blocks` and `zoo.kernels.fused`.
OTHER_NAMES = [
    "loaders.names:Naming",
    "parallel:PPMissingLayer",
    "parallel.communicator:Refusal",
    "parallel.launch:start_ranks",
    "parallel.launch:Ranks",
    "parallel.mesh:Layout",
    "zoo.kernels.triton:TritonKernels",
]
CLASSES_WITH_DOCUMENTED_MEMBERS = [
    "zoo:Config",
    "zoo:Family",
    "zoo:Model",
    "zoo.blocks:Scope",
    "parallel.launch:Rank",
    "parallel.launch:Ranks",
]
# The arguments of these constructors are not public.
MADE_ONLY_BY_ZOO = {"zoo:Model", "zoo.blocks:Scope", "parallel:PPMissingLayer", "parallel.launch:Ranks"}
TEXTS = ["3 1 4 1 5 9 2 6", "2 7 1 8 2 8", "1 4 1 4 2 1 3", "5 7 7 2 1 5 6 6 4 9"]
TRAINING = ["--batch-size", "2", "--lr", "0.01", "--device", "cpu"]
PLANNING = ["--gpus", "4", "--memory", "80GB", "--train", "--json"]


def parameters(function):
    """Each parameter's name, its kind, and whether it has a default. One with an underscore is private."""
    return [
        [parameter.name, parameter.kind.name, parameter.default is not parameter.empty]
        for parameter in inspect.signature(function).parameters.values()
        if not parameter.name.startswith("_")
    ]


def flags():
    """Each command's arguments and options."""
    group = typer.main.get_command(app)
    commands = {"": group, **group.commands}
    return {name: _flags_of(command) for name, command in commands.items()}


def field_paths(value, prefix=""):
    """The dotted path of every field of a JSON value. The items of a list share its path."""
    paths = set()
    if isinstance(value, list):
        for item in value:
            paths |= field_paths(item, prefix)
    elif isinstance(value, dict):
        for name, field in value.items():
            paths.add(prefix + name)
            paths |= field_paths(field, f"{prefix}{name}.")
    return paths


def results(folder, load):
    """What the stored files give."""
    run = folder / "run"
    with load(run, device="cpu", kv_cache_dtype="fp8", kv_scales=folder / "kv_scales.json") as model:
        fp8_logprobs = model.logprobs(TEXTS[0])[0].tolist()
    with load(run, device="cpu", trainable=True) as model:
        optimizer = model.optimizer(resume=run)
        samples = [{"input_ids": ids, "labels": ids} for ids in model.tokenize(TEXTS)]
        loss = model.forward_backward(samples)
        optimizer.step()
        return {
            "fp8_logprobs": fp8_logprobs,
            "loss": loss,
            "steps": optimizer.steps,
            "norm_weight": model.get_weight("model.norm.weight").tolist(),
            "optimizer": _documented_members(type(optimizer)),
        }


def _flags_of(command):
    return [flag for option in command.params for flag in (*option.opts, *option.secondary_opts)]


@cache
def _documented_words():
    """Every word in the examples, and in the code that the manual quotes."""
    root = Path(__file__).parents[2]
    code = [file.read_text() for file in root.glob("examples/*.py")]
    for page in [root / "README.md", *root.glob("docs/*.md")]:
        code += re.findall(r"```.*?```|`[^`]+`", page.read_text(), re.DOTALL)
    return set(re.findall(r"\w+", " ".join(code)))


def _documented_members(owner):
    return [name for name in dir(owner) if not name.startswith("_") and name in _documented_words()]


def _names():
    """Each public name, with its parameters if a program calls it."""
    names = list(OTHER_NAMES)
    for module in (zoo, zoo.blocks, zoo.kernels.fused):
        names += [f"{module.__name__}:{name}" for name in module.__all__]
    for owner in CLASSES_WITH_DOCUMENTED_MEMBERS:
        names += [f"{owner}.{member}" for member in _documented_members(pkgutil.resolve_name(owner))]
    signatures = {}
    for name in names:
        value = pkgutil.resolve_name(name)
        is_error = isinstance(value, type) and issubclass(value, Exception)
        is_called = callable(value) and not is_error and name not in MADE_ONLY_BY_ZOO
        signatures[name] = parameters(value) if is_called else None
    return signatures


def _zoo(*arguments):
    return subprocess.check_output([sys.executable, "-m", "zoo", *map(str, arguments)], text=True)


def _store(folder, scratch):
    from tokenizers import Tokenizer, models, pre_tokenizers

    sizes = {"hidden_size": 12, "intermediate_size": 10, "num_hidden_layers": 2, "vocab_size": 10}
    with zoo.load("llama", config=sizes | {"num_attention_heads": 2}, device="cpu") as model:
        model.save(scratch)
    words = Tokenizer(models.WordLevel({str(token): token for token in range(10)}))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.save(str(scratch / "tokenizer.json"))
    (folder / "data.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    run = folder / "run"
    _zoo("train", scratch, folder / "data.jsonl", "--output", run, "--steps", 2, *TRAINING)
    plan = json.loads(_zoo("plan", run, *PLANNING))
    (folder / "plan.json").write_text(json.dumps(sorted(field_paths(plan))) + "\n")
    with zoo.load(run, 2, device="cpu") as model:
        model.calibrate(TEXTS, folder / "kv_scales.json")
    (folder / "results.json").write_text(json.dumps(results(folder, zoo.load)) + "\n")


if __name__ == "__main__":
    target = Path(__file__).with_name(sys.argv[1])
    target.mkdir()
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in _names().items())
    (target / "names.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    commands = {"architectures": zoo.architectures(), "flags": flags()}
    (target / "commands.json").write_text(json.dumps(commands) + "\n")
    with tempfile.TemporaryDirectory() as scratch_folder:
        _store(target, Path(scratch_folder))
