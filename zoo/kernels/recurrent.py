"""The recurrent part of the kernel interface, and its plain torch form."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.core.batch import Sequences
from zoo.core.state import SlotRows
from zoo.kernels.activations import FUNCTIONS
from zoo.kernels.torch.convolution import convolve
from zoo.kernels.torch.scan import scan

LONGEST_CONVOLUTION = 64
KEY_EPS = 1e-6  # beside the sum of squares of a delta rule's query or key


@dataclass(frozen=True)
class Dynamics:
    """A recurrence's weights, as float32 `[heads]`, and the range to which its time steps are clamped."""

    log_rates: Tensor
    step_biases: Tensor
    skips: Tensor | None = None
    step_limits: tuple[float, float] = (0.0, math.inf)


class RecurrentKernels:
    """Each sequence starts from its row of `slots`, and leaves its last state there. Without, from zeros.

    A back end that captures steps leaves the slot of a padding row unread.
    """

    rms_norm: Callable[..., Tensor]
    steps_prompts = False  # whether `recur` goes a token at a time even through a prompt, and not by `scan`

    def modulate(self, x: Tensor, gate: Tensor, name: str) -> Tensor:
        """`x` times the activation `name` of `gate`, which has its shape of two or three axes."""
        return (x.float() * FUNCTIONS[name](gate.float())).to(x.dtype)

    def convolve(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        silu: bool,
        sequences: Sequences,
        slots: SlotRows | None = None,
    ) -> Tensor:
        """A causal depthwise convolution of `[tokens, width]` by `[width, length]`, and then SiLU if `silu`.

        A state is the last `length - 1` rows of `x`.
        """
        return convolve(x, weight, bias, silu, sequences, slots)

    def recur(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        steps: Tensor,
        betas: Tensor | None,
        dynamics: Dynamics,
        sequences: Sequences,
        slots: SlotRows | None = None,
    ) -> Tensor:
        """Mamba-2's recurrence, or with `betas` the gated delta rule. The result has v's shape.

        q and k are `[tokens, groups, key size]`, v is `[tokens, heads, value size]`, and `steps` and `betas`
        are `[tokens, heads]`. Successive heads share a group. A state S is float32
        `[heads, key size, value size]`, and each token does this to it:

            dt = clamp(softplus(step + bias))
            S = S * exp(-exp(log_rate) * dt)
            S = S + outer(k, dt * v)                                    # Mamba-2
            S = S + outer(k, sigmoid(beta) / key size * (v - k @ S))    # the delta rule
            result = q @ S + skip * v

        The delta rule first gives q and k a mean square of 1, and divides `q @ S` by the key size's root.
        """
        dt = F.softplus(steps.float() + dynamics.step_biases).clamp(*dynamics.step_limits)
        log_decays = -dynamics.log_rates.exp() * dt
        size = k.shape[-1]
        if betas is None:
            out = self.scan(q, k, v, log_decays, dt, False, sequences, slots)
        else:
            q, k = (self.rms_norm(x, None, KEY_EPS / size) for x in (q, k))
            out = self.scan(q, k, v, log_decays, betas.float().sigmoid() / size, True, sequences, slots)
        return out if dynamics.skips is None else torch.addcmul(out, v, dynamics.skips[:, None]).to(v.dtype)

    def scan(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decays: Tensor,
        gains: Tensor,
        delta: bool,
        sequences: Sequences,
        slots: SlotRows | None,
    ) -> Tensor:
        """The chunked core of `recur`, with float32 factors for S and for what each token adds to it."""
        return scan(q, k, v, log_decays, gains, delta, sequences, slots)[0]
