"""What the last stage makes of a micro-batch's final hidden states."""

import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from numbers import Real
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from parallel.collectives import copy_to_tp
from parallel.communicator import Communicator
from zoo.blocks import LanguageHead
from zoo.kernels.autograd import Differentiable
from zoo.kernels.losses import Head
from zoo.training.gradient_injection import inject
from zoo.training.samples import Group, LossInput

LossFunction = Callable[[Any, Any], Any]


@dataclass
class LossTotals:
    """What a call comes to. One tp rank of the last stage keeps it for its replica."""

    loss: float = 0.0
    targets: int = 0
    metrics: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    failure: Exception | None = None
    # The tensors among the metrics, by the sample's index. A whole call's have the replica first.
    outputs: dict[Any, dict[str, Tensor]] = field(default_factory=dict)
    expert_load: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Loss:
    """The mean cross-entropy over a call's `targets`, or else the sum of what `function` returns."""

    function: LossFunction | None
    targets: int
    temperature: float
    scale: float  # for the gradients alone

    def __call__(
        self, head: nn.Module, hidden: Tensor, groups: Sequence[Group], tp: Communicator, totals: LossTotals
    ) -> Tensor:
        """What to run the backward pass from."""
        if self.function is None:
            assert isinstance(head, LanguageHead)
            total = self._head(head, hidden, tp).cross_entropy(
                copy_to_tp(hidden, tp), _targets(groups, hidden)[:, 0]
            )
            if tp.rank == 0:
                totals.loss += total.item() / self.targets
            return total * (self.scale / self.targets)
        if isinstance(head, LanguageHead):
            fused = self._head(head, hidden, tp)
            logprobs, entropy = fused.logprobs(copy_to_tp(hidden, tp), _targets(groups, hidden), entropy=True)
            outputs = torch.cat([entropy[:, None], logprobs], 1)
        else:
            # A head may pool over a document.
            lengths = [len(sample.prompt.ids) for group in groups for sample in group.samples]
            outputs = torch.cat([head(states) for states in hidden.split(lengths)])
        # The function has a graph of its own, on one rank. So the ranks stay in step whatever it does.
        gradient = torch.zeros_like(outputs)
        if tp.rank == 0 and totals.failure is None:
            leaf = outputs.detach().requires_grad_(torch.is_grad_enabled())
            is_language = isinstance(head, LanguageHead)
            views = _language_views(leaf, groups) if is_language else _value_views(leaf, groups, head)
            _differentiate(self.function, views, groups, leaf, totals)
            if leaf.grad is not None:
                gradient = leaf.grad * self.scale
        if tp.size > 1 and outputs.requires_grad:
            gradient = tp.all_reduce(gradient)
        return inject(outputs.new_zeros(()), [outputs], [gradient])

    def _head(self, head: LanguageHead, hidden: Tensor, tp: Communicator) -> Head:
        assert isinstance(head.kernels, Differentiable)
        return Head(
            head.kernels.kernels_for(hidden),
            head.products(),
            head.matrix(),
            head.bias(),
            head.table.first_row,
            tp,
            head.scale,
            head.soft_cap,
            self.temperature,
            head.table.sizes if head.kernels.exact else None,
        )


def _targets(groups: Sequence[Group], beside: Tensor) -> Tensor:
    """For each token the next one, and then its `target_ids`, padded to the most that any sample has."""
    targets = torch.cat([sample.targets for group in groups for sample in group.samples])[:, None]
    inputs = [given for group in groups for given in group.inputs]
    if most := max((given.target_count for given in inputs), default=0):
        targets = F.pad(targets, (0, most))
        for rows, given in zip(targets.split([given.tokens for given in inputs]), inputs, strict=True):
            if given.target_ids is not None:
                rows[:-1, 1 : 1 + given.target_count] = given.target_ids
    return targets.to(beside.device)


def _by_input(outputs: Tensor, groups: Sequence[Group]) -> Iterator[tuple[Tensor, LossInput]]:
    inputs = [given for group in groups for given in group.inputs]
    return zip(outputs.split([given.tokens for given in inputs]), inputs, strict=True)


def _language_views(outputs: Tensor, groups: Sequence[Group]) -> Iterator[SimpleNamespace]:
    """Each sample's `out`."""
    for rows, given in _by_input(outputs, groups):
        out = SimpleNamespace(logprobs=rows[:-1, 1].clone(), entropy=rows[:-1, 0].clone())
        if given.target_ids is not None:
            out.target_logprobs = rows[:-1, 2 : 2 + given.target_count].clone()
        yield out


def _value_views(outputs: Tensor, groups: Sequence[Group], head: Any) -> Iterator[SimpleNamespace]:
    """Each sample's `out`. A sample of several documents has the score of its last."""
    prompts = (sample.prompt for group in groups for sample in group.samples)
    for rows, given in _by_input(outputs, groups):
        start, prompt = 0, next(prompts)
        while start + len(prompt.ids) < given.tokens:
            start += len(prompt.ids)
            prompt = next(prompts)
        yield SimpleNamespace(values=rows.clone(), score=rows[start + head.scored_place(prompt)].clone())


def _differentiate(
    function: LossFunction,
    views: Iterator[SimpleNamespace],
    groups: Sequence[Group],
    leaf: Tensor,
    totals: LossTotals,
) -> None:
    """Runs `function` on the `views` of `leaf`, which so gets its gradient."""
    losses, where, device = [], "", leaf.device
    try:
        for group in groups:
            where = f"on {group.name}"
            outs = list(islice(views, len(group.inputs)))
            fields = [_moved(given.fields, device) for given in group.inputs]
            loss, metrics = _checked(function(outs, fields) if group.listed else function(outs[0], fields[0]))
            loss = torch.as_tensor(loss, dtype=torch.float32, device=device).reshape(())
            if leaf.requires_grad and not _depends_on(loss, leaf) and loss != 0:
                totals.failure = ValueError(
                    f"the loss of {group.name} is {loss.item():.4g}, but has no gradient, since it does not "
                    "depend on `out`: is it detached, or made with .item()? Return 0 where there is nothing "
                    "to learn, and call evaluate to measure without learning"
                )
                return
            losses.append(loss)
            for name, value in metrics.items():
                if isinstance(value, Tensor):
                    totals.outputs.setdefault(group.index, {})[name] = value.detach().to("cpu", copy=True)
                if not isinstance(value, Tensor) or value.numel() == 1:
                    totals.metrics[name] += value.item() if isinstance(value, Tensor) else float(value)
        where = "in its backward pass"
        total = torch.stack(losses).sum()
        totals.loss += total.item()
        if total.requires_grad:
            total.backward()
    except Exception as error:
        totals.failure = ValueError(f"the loss function failed {where}: {type(error).__name__}: {error}")
        totals.failure.add_note("".join(traceback.format_exception(error)))


def _depends_on(loss: Tensor, leaf: Tensor) -> bool:
    """`requires_grad` would not tell, for a loss may have a graph of its own that never reaches the model."""
    nodes = [loss.grad_fn]
    seen = set()
    while nodes:
        node = nodes.pop()
        if node is None or node in seen:
            continue
        if getattr(node, "variable", None) is leaf:
            return True
        seen.add(node)
        nodes.extend(source for source, _ in node.next_functions)
    return False


def _moved(fields: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    return {
        key: value.detach().to(device) if isinstance(value, Tensor) else value
        for key, value in fields.items()
    }


def _checked(result: Any) -> tuple[Any, Mapping[str, Any]]:
    loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not isinstance(metrics, Mapping):
        raise TypeError(f"its metrics must be a dict of numbers, not {metrics!r:.80}")
    if not (loss.numel() == 1 if isinstance(loss, Tensor) else isinstance(loss, Real)):
        found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
        raise TypeError(f"its loss must be one number, not {found:.80}")
    for name, value in metrics.items():
        if not isinstance(value, Tensor | Real):
            raise TypeError(f"its {name} must be one number or a tensor, not {value!r:.80}")
    return loss, metrics
