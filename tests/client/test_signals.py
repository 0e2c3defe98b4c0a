"""Wherever a signal arrives, a call leaves the state before it or the one after."""

import signal
import sys
import threading
from contextlib import contextmanager

import pytest
import torch
from torch import optim

import zoo
from parallel.launch import Workers
from tests.support.families import tiny
from tests.support.matrix import run
from tests.support.tiny import assert_close
from tests.training.support import labelled, reference, train

SAMPLES = labelled(5, 4)
IDS = [5, 6, 7]
FIRST, LAST = "model.embed_tokens.weight", "lm_head.weight"
# The files in which a call's bookkeeping is done.
PLUMBING = ("api/client", "api/changes", "api/training", "api/tracking", "core/interrupts", "core/defaults")
PLUMBING += ("launch/", "rank/", "training/gradients", "training/trainer", "training/optimizer")


class Alarm(Exception):
    pass


def raise_alarm(number, frame):
    raise Alarm


@contextmanager
def handling(number, handler):
    usual = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, usual)


def alarm():
    signal.raise_signal(signal.SIGUSR1)


def ctrl_c_twice():
    signal.raise_signal(signal.SIGINT)
    signal.raise_signal(signal.SIGINT)


def call_with_signal(call, point, send):
    """`send` at the `point`-th place where Python looks for signals. Returns the files of all such places."""
    files = []

    def count(frame, event, _):
        # Closing an unfinished generator counts as a call too, and Python drops whatever is raised there.
        if event in ("call", "c_return") and frame.f_code.co_name != "<genexpr>":
            files.append(frame.f_code.co_filename)
            if len(files) - 1 == point:
                send()

    with handling(signal.SIGUSR1, raise_alarm), handling(signal.SIGINT, signal.default_int_handler):
        has_raised = False
        try:
            sys.setprofile(count)
            call()
            sys.setprofile(None)
        except (Alarm, KeyboardInterrupt):
            has_raised = True
        finally:
            sys.setprofile(None)
    assert has_raised == (0 <= point < len(files))
    return files


class Scene:
    """A model with gradients that await a step, and the calls to interrupt on it."""

    def __init__(self, load, tp):
        self.model = load(tiny("llama").folder, tp, trainable=True)
        self.optimizer = self.model.optimizer(optim.SGD, lr=0.5)
        self.weights = tiny("llama").model.state_dict()
        self.doubled = {name: 2 * self.weights[name] for name in (FIRST, LAST)}

    def reset(self):
        self.model.update_weights(self.weights)
        self.optimizer.zero_grad()
        self.model.forward_backward(SAMPLES[:1])
        self.first_step = self.optimizer.steps

    def forward_backward(self):
        self.model.forward_backward(SAMPLES, microbatch_tokens=5)

    def step(self):
        self.optimizer.step()

    def update_weights(self):
        self.model.update_weights(self.doubled)

    def generate(self):
        self.model.generate([IDS], max_tokens=2)

    def logprobs(self):
        self.model.logprobs([IDS])

    def state(self):
        """As another thread finds it, which would wait for ever for a lock or a turn that was left taken."""
        found = []

        def look():
            try:
                readers = self.model.get_weight, self.model.get_gradient
                tensors = [read(name) for read in readers for name in (FIRST, LAST)]
                found.extend(None if tensor is None else tensor.tolist() for tensor in tensors)
                found.append(self.model.generate([IDS], max_tokens=2)[0].logprobs)
                found.append(self.optimizer.steps - self.first_step)
                found.append(self.model.stats()["running"] + self.model.stats()["waiting"])
            except RuntimeError as error:
                found[:] = [str(error)]

        thread = threading.Thread(target=look, daemon=True)
        thread.start()
        thread.join(60)
        assert not thread.is_alive()
        return found


def spread(items, count):
    return items[:: max(len(items) // count, 1)]


@pytest.mark.parametrize("count", [run(2, quick=True), run(60, quick=False)])
@pytest.mark.parametrize("name", ["forward_backward", "step", "update_weights", "generate", "logprobs"])
@pytest.mark.parametrize(("tp", "send"), [(1, alarm), (1, ctrl_c_twice), (2, alarm), (2, ctrl_c_twice)])
@pytest.mark.after_quick
def test_a_signal_at_any_point_leaves_a_whole_state(load, tp, send, name, count):
    scene = Scene(load, tp)
    scene.reset()
    before = scene.state()
    scene.reset()
    files = call_with_signal(getattr(scene, name), -1, send)
    after = scene.state()
    plumbing = [point for point, file in enumerate(files) if any(part in file for part in PLUMBING)]
    for point in {*spread(plumbing[1:], count), *spread(range(len(files) // 2, len(files)), count // 2)}:
        scene.reset()
        call_with_signal(getattr(scene, name), point, send)
        found = scene.state()
        if len(found) == 1:
            # Only a second Ctrl-C may cut a change short, and then every later call says so.
            assert send is ctrl_c_twice and name not in ("generate", "logprobs"), found
            assert ("spoiled" if name == "forward_backward" else "the model is closed") in found[0]
            scene = Scene(load, tp)
        else:
            assert found in (before, after), files[point]


@pytest.mark.parametrize("tp", [1, 2])
def test_a_handler_may_save_the_model_that_it_interrupts(load, tmp_path, tp):
    scene = Scene(load, tp)
    scene.reset()
    real = scene.model._client.ranks.call

    def call(*arguments, **options):
        del scene.model._client.ranks.call
        signal.raise_signal(signal.SIGTERM)
        return real(*arguments, **options)

    scene.model._client.ranks.call = call
    with handling(signal.SIGTERM, lambda *_: scene.model.save(tmp_path, optimizer=scene.optimizer)):
        scene.step()
    assert load(tmp_path, trainable=True).optimizer(optim.SGD, resume=tmp_path).steps == 1


def test_every_handler_runs_once_after_the_call_and_is_put_back(load):
    model, events = load(tiny("llama").folder, trainable=True), []

    def loss(out, sample):
        for number in signal.SIGUSR1, signal.SIGUSR2, signal.SIGUSR2:
            signal.raise_signal(number)
        events.append("loss")
        return out.logprobs.sum(), {"samples": 1}

    def note(number, frame):
        events.append(number)

    with handling(signal.SIGUSR1, raise_alarm), handling(signal.SIGUSR2, note):
        with pytest.raises(Alarm):
            model.forward_backward(SAMPLES, loss=loss)
        assert signal.getsignal(signal.SIGUSR2) is note
    assert events == ["loss", "loss", signal.SIGUSR2]
    assert model.metrics == {"samples": 2}


def test_a_second_ctrl_c_ends_a_loss_at_once_and_a_step_with_the_model(load):
    class Endless(optim.SGD):
        def step(self):
            ctrl_c_twice()
            pytest.fail("the step went on")

    model = load(tiny("llama").folder, trainable=True)
    optimizer = model.optimizer(Endless)
    model.forward_backward(SAMPLES)
    gradient = model.get_gradient(LAST).clone()
    with handling(signal.SIGINT, signal.default_int_handler):
        with pytest.raises(KeyboardInterrupt):
            model.forward_backward(SAMPLES, loss=lambda out, _: ctrl_c_twice() or out.logprobs.sum())
        assert torch.equal(model.get_gradient(LAST), gradient)
        with pytest.raises(KeyboardInterrupt):
            optimizer.step()
    with pytest.raises(RuntimeError, match="closed, since KeyboardInterrupt left a change half made"):
        model.get_weight(LAST)


@pytest.mark.slow
def test_a_launched_rank_that_alone_gets_a_signal_stays_in_step_with_the_others():
    folder, samples = tiny("llama").folder, SAMPLES

    def program(rank):
        """Runs where torch.distributed is initialised, so that each process is a caller and a rank."""

        class Signalling(optim.SGD):
            def step(self):
                signal.raise_signal(signal.SIGUSR1)  # a class of one's own runs on rank 0 alone
                super().step()

        def time_out(number, frame):
            raise TimeoutError

        signal.signal(signal.SIGUSR1, time_out)
        with zoo.load(folder, tp=2, device="cpu", trainable=True) as model:
            if rank.index == 0:  # a change that the other caller does not make
                model.update_weights({"lm_head.weight": model.get_weight("lm_head.weight")})
            model.follow()
            optimizer, timeouts = model.optimizer(Signalling, lr=0.1), 0
            for _ in range(2):
                model.forward_backward(samples)
                try:
                    optimizer.step()
                except TimeoutError:
                    timeouts += 1
            assert (optimizer.steps, timeouts) == (2, 0 if rank.index else 2)
            return model.get_weight("lm_head.weight")

    expected = reference("llama")
    for _ in range(2):
        train(expected, optim.SGD(expected.parameters(), lr=0.1), samples)
    with Workers(2) as processes:
        assert_close(processes.call(program), expected.lm_head.weight.detach())
