"""Records what a release offers and stores: `python -m tests.released.record NAME`, run on that release.

The folder NAME beside this file is never changed afterwards.
"""

import contextlib
import inspect
import json
import pkgutil
import subprocess
import sys
import tempfile
from pathlib import Path

import typer

import zoo
import zoo.blocks
from zoo.cli import app

# What the manual offers besides `zoo.__all__` and `zoo.blocks.__all__`.
OTHER_NAMES = [
    "loaders.names:Naming",
    "parallel:PPMissingLayer",
    "parallel.communicator:Refusal",
    "parallel.launch:start_ranks",
    "parallel.launch:Rank",
    "parallel.launch:Ranks",
    "parallel.mesh:Layout",
    "zoo.kernels.triton:TritonKernels",
]
TEXTS = ["3 1 4 1 5 9 2 6", "2 7 1 8 2 8", "1 4 1 4 2 1 3", "5 7 7 2 1 5 6 6 4 9"]
TRAINING = ["--batch-size", "2", "--lr", "0.01", "--device", "cpu"]
SAMPLING = {"max_tokens": 12, "temperature": 0.9, "top_p": 0.9, "repetition_penalty": 1.3, "n": 2, "seed": 7}
PLANNING = ["--gpus", "4", "--memory", "1MB", "--train", "--json"]


def parameters(function):
    """Each parameter's name, kind and default. Those with an underscore are not public."""
    found = (each for each in inspect.signature(function).parameters.values() if each.name[0] != "_")
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in found
    ]


def signatures(name, value):
    """Of `value`, and of its members if it is a class. Those that cannot be called have None."""
    found = {name: parameters(value) if callable(value) and name != "zoo:Model" else None}
    with contextlib.suppress(AttributeError):
        for base in value.__mro__:
            if base.__module__.startswith(("zoo.", "parallel.", "loaders.")):
                for member in (member for member in vars(base) if member[0] != "_"):
                    own = getattr(value, member)
                    found[f"{name}.{member}"] = parameters(own) if inspect.isroutine(own) else None
    return found


def flags():
    """Each command's arguments and options, with their defaults."""
    group = typer.main.get_command(app)
    return {
        name: {
            flag: repr(option.default)
            for option in command.params
            for flag in (*option.opts, *option.secondary_opts)
        }
        for name, command in {"": group, **group.commands}.items()
    }


def _interface():
    import zoo.kernels.fused

    names = {}
    for module in (zoo, zoo.blocks, zoo.kernels.fused):
        for name in module.__all__:
            names |= signatures(f"{module.__name__}:{name}", getattr(module, name))
    for name in OTHER_NAMES:
        names |= signatures(name, pkgutil.resolve_name(name))
    for architecture in zoo.architectures():
        family = next(each for each in _subclasses(zoo.Family) if architecture in _names(each))
        names[f"{family.__module__}:{family.__name__}"] = None
    return {"names": names, "architectures": zoo.architectures(), "flags": flags()}


def _names(family):
    return (*vars(family).get("architectures", ()), vars(family).get("model_type"))


def _subclasses(base):
    return [each for child in base.__subclasses__() for each in (child, *_subclasses(child))]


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
    (folder / "plan.json").write_text(_zoo("plan", run, *PLANNING))
    with zoo.load(run, 2, device="cpu") as model:
        model.calibrate(TEXTS, folder / "kv_scales.json")
    (folder / "results.json").write_text(json.dumps(results(folder, zoo.load)) + "\n")


def results(folder, load):
    """What the stored files give."""
    run = folder / "run"
    with load(run, device="cpu", kv_cache_dtype="fp8", kv_scales=folder / "kv_scales.json") as model:
        found = {"fp8_logprobs": model.logprobs(TEXTS[0])[0].tolist()}
    with load(run, device="cpu", trainable=True) as model:
        found["sampled"] = [output.token_ids for output in model.generate(TEXTS, **SAMPLING)]
        optimizer = model.optimizer(resume=run)
        samples = [{"input_ids": ids, "labels": ids} for ids in model.tokenize(TEXTS)]
        found["loss"] = model.forward_backward(samples)
        optimizer.step()
        found |= {"steps": optimizer.steps, "norm_weight": model.get_weight("model.norm.weight").tolist()}
        found["optimizer"] = sorted(signatures("", type(optimizer)))[1:]
    return found


if __name__ == "__main__":
    target = Path(__file__).with_name(sys.argv[1])
    target.mkdir()
    interface = _interface()
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in interface.pop("names").items())
    (target / "names.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    (target / "commands.json").write_text(json.dumps(interface) + "\n")
    with tempfile.TemporaryDirectory() as scratch_folder:
        _store(target, Path(scratch_folder))
