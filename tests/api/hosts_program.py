"""What each rank runs for test_hosts.py: `python -m tests.api.hosts_program FOLDER STEP ...`.

FOLDER has the inputs, in inputs.pt, and gets each step's results. Each feature is a function that a test
also runs on one rank, for the results to expect.
"""

import json
import os
import sys
import urllib.request
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from torch import optim

import zoo
from parallel.transport.sockets import SocketLink

IDS = [5, 6, 7, 8]
SAMPLES = [{"input_ids": IDS[:end], "labels": IDS[:end]} for end in (2, 3, 4)]
QUESTION = [{"role": "user", "content": "Rain?"}]
ME = int(os.environ.get("RANK", 0))
SIZE = int(os.environ.get("WORLD_SIZE", 1))


def load(folder, **options):
    return zoo.load(folder, pp=SIZE, device="cpu", dtype="float32", progress=False, **options)


def tokens(outputs):
    return [output.token_ids for output in outputs]


def chatting(inputs, scratch, run):
    def calls(model):
        model.add_adapter("tuned", inputs["adapter"])
        sampled = {"temperature": 0.8, "seed": 1, "top_logprobs": 2, "logit_bias": {3: 2.0}, "n": 2}
        found = [
            tokens(model.generate([IDS], max_tokens=5, adapter="tuned")),
            tokens(model.generate([IDS], max_tokens=5, **sampled)),
            tokens(model.chat(QUESTION, max_tokens=8, regex="[a-c]{3}", temperature=0)),
            model.logits([IDS]),
            model.logprobs([IDS]),
            model.hidden_states([IDS], layers=[1]),
            model.loglikelihoods([(IDS[:2], IDS[2:])]),
        ]
        weight = model.get_weight("model.norm.weight")
        model.update_weights({"model.norm.weight": 2 * weight})
        model.release_cache()
        with model.trace():
            found.append(model.logits([IDS]))
        model.calibrate([IDS], scratch / "scales.json")
        with pytest.raises(ValueError, match="nothing"):
            model.get_weight("nothing")
        return found

    with load(inputs["chat"]) as model:
        found = run(model, calls)
        # All ranks make this call, with the adapter and its files that they have taken over from rank 0.
        after = tokens(model.chat(QUESTION, max_tokens=3, temperature=0, adapter="tuned"))
        model.remove_adapter("tuned")
    return found, after


def serving(inputs, scratch, run):
    def calls(model):
        with model.serve(port=0, name="tiny") as server:
            body = json.dumps({"model": "tiny", "prompt": IDS, "max_tokens": 4, "temperature": 0}).encode()
            request = urllib.request.Request(f"{server.url}/completions", body)
            request.add_header("content-type", "application/json")
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
                return json.load(answer)["choices"][0]["text"]

    with load(inputs["chat"], draft="ngram") as model:
        return run(model, calls)


def seeing(inputs, scratch, run):
    def calls(model):
        return tokens(model.generate(inputs["images"], max_tokens=3)), model.logits(inputs["images"])

    with load(inputs["vision"]) as model:
        return run(model, calls)


def embedding(inputs, scratch, run):
    with load(inputs["encoder"], task="embed") as model:
        return run(model, lambda model: model.embed([IDS, IDS[:2]]))


def training(inputs, scratch, run):
    def calls(model):
        scheduler = partial(optim.lr_scheduler.StepLR, step_size=1, gamma=0.5)
        new_optimizer = partial(model.optimizer, optim.SGD, lr=0.1, momentum=0.9, scheduler=scheduler)
        optimizer = new_optimizer()
        found = [model.forward_backward(SAMPLES, router_loss=0.1), model.get_gradient("model.norm.weight")]
        found += [optimizer.step(), optimizer.lr]
        model.save(scratch / "trained", optimizer=optimizer)
        optimizer = new_optimizer(resume=scratch / "trained")
        found += [model.forward_backward(SAMPLES), optimizer.step(), model.evaluate(SAMPLES)]
        optimizer.zero_grad()
        with pytest.raises(OSError, match="config.json"):
            model.save(scratch / "trained" / "config.json")
        return found

    with load(inputs["experts"], trainable=True) as model:
        return run(model, calls)


def tuning(inputs, scratch, run):
    def calls(model):
        optimizer = model.optimizer(lr=0.01)
        found = [model.forward_backward(SAMPLES), optimizer.step()]
        model.save(scratch / "tuned")
        return found

    with load(inputs["chat"], lora={"r": 2}, trainable=True) as model:
        return run(model, calls)


FEATURES = (chatting, serving, seeing, embedding, training, tuning)


def as_leader(model, calls):
    found = calls(model) if ME == 0 else None
    model.follow()
    return found


def features(inputs, scratch):
    return [feature(inputs, scratch, as_leader) for feature in FEATURES]


def marking_loss(marker):
    def loss(out, sample):
        marker.touch()
        return -out.logprobs.sum()

    return loss


def code(inputs, scratch):
    """The last stage runs the loss function, and so leaves the marker."""

    def calls(model):
        try:
            model.evaluate(SAMPLES, loss=marking_loss(scratch / "led"))
            error = None
        except ValueError as refusal:
            error = str(refusal)
        return error, model.evaluate(SAMPLES)

    with load(inputs["chat"], trainable=True) as model:
        found = as_leader(model, calls)
        model.evaluate(SAMPLES, loss=marking_loss(scratch / "together"))
    return found


def code_with_other_keys(inputs, scratch):
    found = {}
    for name, keys in inputs["keys"].items():
        os.environ["ZOO_CLUSTER_KEY"] = keys[ME]
        (scratch / name).mkdir(exist_ok=True)
        found[name] = code(inputs, scratch / name)
    return found


@contextmanager
def counting_round_trips(counts):
    """Count the times that this rank reads from another host after it has written to one."""
    events = []
    write = SocketLink.write
    read = SocketLink.read
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SocketLink, "write", lambda *args: (events.append("w"), write(*args)))
        patch.setattr(SocketLink, "read", lambda *args: (events.append("r"), read(*args)))
        yield
    counts.append("".join(events).count("wr"))


def round_trips(inputs, scratch):
    def calls(model):
        model.generate([IDS], max_tokens=2)
        counts = []
        with counting_round_trips(counts):
            model.release_cache()
        model.generate([IDS], max_tokens=2)
        for count in 10, 30:
            with counting_round_trips(counts):
                outputs = model.generate([[count]], max_tokens=count, temperature=0, ignore_eos=True)
        return counts, tokens(outputs)

    with load(inputs["chat"]) as model:
        return as_leader(model, calls)


def listeners(inputs, scratch):
    with load(inputs["chat"]) as model:
        model.generate([IDS], max_tokens=2)
        connections = psutil.Process().net_connections()
        return sorted({each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN})


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    stored_inputs = torch.load(folder / "inputs.pt", weights_only=False)
    results = {step: globals()[step](stored_inputs, folder) for step in sys.argv[2:]}
    torch.save(results, folder / f"{ME}.pt")
