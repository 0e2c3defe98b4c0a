"""A call that changes the model happens whole or not at all, and the caller knows which."""

import math
import signal
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch import optim

from parallel.launch.digest import digest
from parallel.launch.ranks import InProcess
from parallel.transport import wire
from tests.support.families import tiny
from tests.support.tiny import assert_close
from tests.training.support import (
    SAMPLES,
    assert_gradients,
    assert_weights,
    check_training,
    expected_for,
    reference,
    train,
)

NORM, SCALE = "model.norm.weight", "model.layers.0.self_attn.k_scale"


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("schedule", [lambda step: [1, 0.5][step], lambda step: [1, 0.5, math.nan, 1][step]])
def test_a_step_whose_schedule_fails_changes_nothing(load, schedule, tp):
    model, expected = load(tiny("llama").folder, tp, trainable=True), reference("llama")
    optimizer = model.optimizer(optim.SGD, lr=0.2, schedule=schedule, groups={"norm": {}})
    model.forward_backward(SAMPLES)
    optimizer.step()
    train(expected, optim.SGD(expected.parameters(), lr=0.2), SAMPLES)
    model.forward_backward(SAMPLES)
    gradient = model.get_gradient(NORM).clone()
    for _ in range(2):
        with pytest.raises(ValueError, match="the schedule failed for step 2"):
            optimizer.step()
    assert (optimizer.steps, optimizer.lr) == (1, 0.1) and torch.equal(model.get_gradient(NORM), gradient)
    assert_weights(model, expected)


@pytest.mark.parametrize("rate", [0.4, torch.tensor(0.4)])
def test_a_step_can_be_tried_again_once_its_schedule_is_mended(load, rate):
    model, expected = load(tiny("llama").folder, trainable=True), reference("llama")
    factors = {1: 0.5, 3: 0.5}
    optimizer = model.optimizer(
        optim.SGD,
        lr=rate,
        scheduler=lambda own: optim.lr_scheduler.MultiplicativeLR(own, lambda n: factors[n]),
    )
    for step, used in enumerate([0.4, 0.2, 0.1]):
        model.forward_backward(SAMPLES)
        if step == 1:
            with pytest.raises(ValueError, match="KeyError"):
                optimizer.step()
            factors[2] = 0.5
        optimizer.step()
        train(expected, optim.SGD(expected.parameters(), lr=used), SAMPLES)
    assert_weights(model, expected)


@pytest.mark.parametrize("tp", [1, 2])
def test_an_optimizer_that_fails_is_closed_and_leaves_the_weights_and_the_ranks(load, tmp_path, tp):
    class Broken(optim.SGD):
        def step(self):
            super().step()
            raise ArithmeticError("no")

    model, expected = load(tiny("llama").folder, tp, trainable=True), reference("llama")
    with pytest.raises(ValueError, match="AdamW refused"):
        model.optimizer(capturable=True, fused=False)
    optimizer = model.optimizer(lr=0.1, groups={"norm": {"optimizer": Broken, "lr": 0.1}})
    model.forward_backward(SAMPLES)
    with pytest.raises(ArithmeticError):
        optimizer.step()
    assert optimizer.steps == 0
    assert_weights(model, expected)
    for call in optimizer.step, lambda: model.save(tmp_path, optimizer=optimizer):
        with pytest.raises(RuntimeError, match="the optimizer is closed.*ArithmeticError"):
            call()
    with pytest.raises(RuntimeError, match="spoiled by a step that failed"):
        model.get_gradient(NORM)

    optimizer = model.optimizer(optim.SGD, lr=0.1)
    model.forward_backward(SAMPLES)
    optimizer.step()
    train(expected, optim.SGD(expected.parameters(), lr=0.1), SAMPLES)
    assert_weights(model, expected)


def test_a_failure_between_microbatches_never_leaves_some_of_their_gradients(load):
    model = load(tiny("llama").folder, trainable=True)
    optimizer = model.optimizer(optim.SGD, lr=0.1)

    def run_out_of_memory():
        hook = model.module.embedding.register_forward_hook(mock.Mock(side_effect=[None, MemoryError]))
        with hook, pytest.raises(MemoryError):
            model.forward_backward(SAMPLES, microbatch_tokens=16)

    run_out_of_memory()
    model.forward_backward(SAMPLES)
    assert_gradients(model, expected_for("llama")[1])

    run_out_of_memory()  # this time its gradients were being added to earlier ones
    for call in optimizer.step, lambda: model.forward_backward(SAMPLES), lambda: model.get_gradient(NORM):
        with pytest.raises(RuntimeError, match="spoiled.*zero_grad"):
            call()
    optimizer.zero_grad()
    check_training(model, "llama")


def test_a_failure_within_an_update_of_the_weights_closes_the_model(load):
    model = load(tiny("llama").folder, trainable=True)
    optimizer = model.optimizer(optim.SGD, lr=0.1, groups={"norm": {}})
    model.forward_backward(SAMPLES)
    failing = mock.patch.object(optim.SGD, "step", side_effect=[None, MemoryError])
    with failing, pytest.raises(MemoryError):
        optimizer.step()
    with pytest.raises(RuntimeError, match="closed, since MemoryError left a change half made"):
        model.get_weight(NORM)


@contextmanager
def interrupted(model, after):
    """Ctrl-C comes just before the next call to the ranks, or just after it."""
    real = model._client.call

    def call(*arguments):
        model._client.call = real
        if after:
            real(*arguments)
        raise KeyboardInterrupt

    with mock.patch.object(model._client, "call", call), pytest.raises(KeyboardInterrupt):
        yield


@pytest.mark.filterwarnings("ignore:the FP8 cache has no scales")
@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("after", [False, True])
def test_the_caller_keeps_track_through_ctrl_c(load, tmp_path, tp, after):
    model = load(tiny("llama").folder, tp, trainable=True, kv_cache_dtype="fp8")
    optimizer, before = model.optimizer(optim.SGD, lr=0.1), model.get_weight(NORM)
    model.forward_backward(SAMPLES)
    with interrupted(model, after):
        optimizer.step()
    assert optimizer.steps == int(after) and torch.equal(model.get_weight(NORM), before) != after

    with interrupted(model, after):
        model.update_weights({NORM: torch.ones(48), SCALE: torch.tensor(0.01)})
    model.save(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    assert (SCALE in saved) == torch.equal(saved[NORM], torch.ones(48)) == after
    reopened = load(tmp_path, tp, kv_cache_dtype="fp8")
    assert_close(model.logprobs([[1, 2, 3, 4]]), reopened.logprobs([[1, 2, 3, 4]]))

    with interrupted(model, after):
        model.optimizer(optim.SGD, lr=0.7)
    if after:
        with pytest.raises(ValueError, match="replaced"):
            optimizer.step()
    else:
        assert optimizer.step() > 0 and optimizer.lr == 0.1


def test_ctrl_c_within_a_lone_ranks_call_waits_for_its_end(load):
    def trained(press):
        def loss(out, sample):
            press()
            return out.logprobs.sum()

        class Pressing(optim.SGD):
            def step(self):
                press()
                super().step()

        model = load(tiny("llama").folder, trainable=True)
        optimizer = model.optimizer(Pressing, lr=0.1)
        with press.expected():
            model.forward_backward(SAMPLES, loss=loss, microbatch_tokens=1)
        with press.expected():
            optimizer.step()
        return optimizer.steps, model.get_weight(NORM).tolist()

    class Key:
        armed = False

        def __call__(self):
            if self.armed:
                self.armed = False
                signal.raise_signal(signal.SIGINT)

        @contextmanager
        def expected(self):
            self.armed, usual = True, signal.signal(signal.SIGINT, signal.default_int_handler)
            with pytest.raises(KeyboardInterrupt):
                yield
            signal.signal(signal.SIGINT, usual)

    assert trained(Key()) == trained(mock.MagicMock())


@pytest.mark.parametrize("setting", ["dtype", "device"])
def test_training_does_not_depend_on_torchs_defaults(load, setting):
    sample = {"input_ids": [1, 2, 3, 4], "labels": [1, 2, 3, 4], "position_ids": [0, 1, 0, 1]}

    def trained(change, during, usual):
        model = load(tiny("llama").folder, trainable=True)
        change(during)
        try:
            optimizer = model.optimizer(lr=0.1, groups={"norm": {"optimizer": optim.Adafactor}})
            model.forward_backward([sample])
            model.forward_backward([sample], loss=lambda out, _: out.logprobs.sum())
            optimizer.step()
            assert model.embed([]).dtype == torch.float32
        finally:
            change(usual)
        return model.logits([[1, 2]])[0]

    other, usual = {"dtype": (torch.bfloat16, torch.float32), "device": ("meta", None)}[setting]
    change = getattr(torch, f"set_default_{setting}")
    assert torch.equal(trained(change, other, usual), trained(change, usual, usual))


class Tagged(torch.Tensor):
    pass


def without_values():
    from torch._subclasses import FakeTensorMode

    freed = torch.ones(48)
    freed.untyped_storage().resize_(0)
    with FakeTensorMode():
        fake = torch.ones(48)
    nested = torch.nested.nested_tensor([torch.ones(48)], layout=torch.jagged)
    return [freed, torch.empty(48, device="meta"), fake, nested, torch.nn.UninitializedParameter()]


def test_odd_tensors_are_read_or_refused_and_never_crash(load):
    model, values = load(tiny("llama").folder, 2), torch.arange(48.0)
    kinds = [torch.nn.Parameter, torch.Tensor.to_sparse, torch.Tensor.double, lambda x: x.as_subclass(Tagged)]
    for factor, kind in enumerate([*kinds, lambda x: torch.stack([x, x], 1)[:, 1]]):
        model.update_weights({NORM: kind(values * factor)})
        assert torch.equal(model.get_weight(NORM), values * factor)
        assert digest(kind(values)) == digest(kind(values)) != digest(kind(values + 1))
    for index, tensor in enumerate(without_values()):
        with pytest.raises(ValueError, match=f"{NORM} must be a floating-point tensor with values"):
            model.update_weights({NORM: tensor})
        with pytest.raises(ValueError, match="does not hold its own values"):
            wire.bytes_of(tensor)
        assert digest(tensor) == digest(without_values()[index])


def test_a_stream_of_weights_may_reuse_its_buffer(load):
    model, buffer = load(tiny("llama").folder), torch.zeros(48)
    names = [NORM, "model.layers.0.input_layernorm.weight"]
    model.update_weights((name, buffer.fill_(index)) for index, name in enumerate(names))
    assert [model.get_weight(name).tolist() for name in names] == [[0] * 48, [1] * 48]


def test_an_update_too_large_for_float16_is_refused(load):
    with pytest.raises(ValueError, match=f"{NORM} has values too large for torch.float16"):
        load(tiny("llama").folder, dtype="fp16").update_weights({NORM: torch.full([48], 1e5)})


def test_the_state_dict_of_an_fsdp2_model_is_gathered(workers):
    folder, values = tiny("llama").folder, torch.arange(48.0)

    def update(rank):
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import fully_shard

        import zoo
        from parallel.launch.digest import digest
        from parallel.mesh import Layout

        replicas = rank.mesh(Layout(1, 1, 2), "cpu").dp
        norm = torch.nn.RMSNorm(48)
        norm.weight.data.copy_(values)
        fully_shard(norm, mesh=DeviceMesh.from_group(replicas.group, "cpu"))
        with zoo.load(folder, device="cpu", dp=1, _workers=InProcess()) as model:
            model.update_weights(norm.state_dict(prefix="model.norm."))
            return replicas.gather_objects((model.get_weight(NORM), digest(norm.state_dict())))

    (first, first_digest), (second, second_digest) = workers(2).call(update)
    assert torch.equal(first, values) and torch.equal(second, values) and first_digest == second_digest
