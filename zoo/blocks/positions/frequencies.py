"""The frequency of each rotary pair, for every kind of scaling."""

import math

import torch
from torch import Tensor

from zoo.core.config import Config


class Frequencies:
    """The unscaled kind. `rope` is one of a config's `rope_parameters`."""

    gain = 1.0  # multiplies cos and sin
    stable_length: int | None = None  # past it, the frequencies depend on the sequence's length

    def __init__(self, rope: Config, config: Config, head_size: int) -> None:
        rope.refuse("alpha", "llama_4_scaling_beta", "long_mscale", "short_mscale")
        self.width = self.columns(rope, head_size)
        if self.width % 2 or not 0 < self.width <= head_size:
            raise ValueError(f"rotary cannot pair {self.width} columns of a head of size {head_size}")
        self.is_partial = self.width < head_size
        self.theta = _above(1, rope, "rope_theta")
        self.length = config.size("max_position_embeddings")
        self.original_length = _original_length(rope, config)
        self.exponents = torch.arange(0, self.width, 2, dtype=torch.float32, device="cpu") / self.width
        self.table = self.prepare(1 / self.theta**self.exponents, rope)

    def columns(self, rope: Config, head_size: int) -> int:
        """How many of a head's columns are paired."""
        return int(head_size * rope.number("partial_rotary_factor", 1.0))

    def prepare(self, plain: Tensor, rope: Config) -> Tensor:
        """What `select` works from, given the unscaled frequencies."""
        return plain

    def select(self, horizons: Tensor) -> Tensor:
        """The frequencies for tokens whose sequences have the lengths `horizons`."""
        return self.table

    def __call__(self, horizons: Tensor) -> Tensor:
        """`[pairs]`, or `[tokens, pairs]` if they depend on the length of each token's sequence."""
        self.table = self.table.to(horizons.device)
        return self.select(horizons)

    def factor(self, rope: Config) -> float:
        return _above(0, rope, "factor", self.length / self.original_length)


class LinearScaling(Frequencies):
    def prepare(self, plain: Tensor, rope: Config) -> Tensor:
        return plain / _above(0, rope, "factor")


class Proportional(Frequencies):
    """The whole head is paired, but only the fastest `partial_rotary_factor` of the pairs rotate."""

    def columns(self, rope: Config, head_size: int) -> int:
        return head_size

    def prepare(self, plain: Tensor, rope: Config) -> Tensor:
        if (part := rope.number("partial_rotary_factor", 1.0)) > 1:
            raise ValueError(f"the config's partial_rotary_factor is {part}, but must be at most 1")
        plain[int(part * self.width // 2) :] = 0
        return plain / _above(0, rope, "factor", 1.0)


class Dynamic(Frequencies):
    """NTK scaling: theta grows with a sequence that is longer than the model's length."""

    def prepare(self, plain: Tensor, rope: Config) -> Tensor:
        self.stable_length = self.length
        self.growth = _above(0, rope, "factor") / self.length
        return -self.exponents

    def select(self, horizons: Tensor) -> Tensor:
        stretch = (horizons[:, None] - self.length).clamp(min=0) * self.growth + 1
        return (self.theta * stretch ** (self.width / max(self.width - 2, 1))) ** self.table


class Yarn(Frequencies):
    """Fast pairs keep their frequency, slow ones are divided by `factor`, and a ramp joins the two."""

    def prepare(self, plain: Tensor, rope: Config) -> Tensor:
        factor = self.factor(rope)

        def gain(weight: float) -> float:
            return 1 + 0.1 * weight * math.log(max(factor, 1))

        def pair_with(rotations: float) -> float:
            """The index of the pair that makes this many rotations over the original length."""
            return self.width * math.log(self.original_length / (math.tau * rotations), self.theta) / 2

        mscale = rope.number("mscale", 0)
        mscale_all_dim = rope.number("mscale_all_dim", 0)
        default_gain = gain(mscale) / gain(mscale_all_dim) if mscale and mscale_all_dim else gain(1)
        self.gain = rope.number("attention_factor", default_gain)
        low = pair_with(rope.number("beta_fast", 0) or 32)
        high = pair_with(rope.number("beta_slow", 0) or 1)
        if rope.is_on("truncate"):
            low = math.floor(low)
            high = math.ceil(high)
        low = max(low, 0)
        high = min(high, self.width - 1)
        ramp = (torch.arange(len(plain)).to(plain) - low) / (high - low or 0.001)
        return plain.lerp(plain / factor, ramp.clamp(0, 1))


class Llama3Scaling(Frequencies):
    def prepare(self, plain: Tensor, rope: Config) -> Tensor:
        low = rope.number("low_freq_factor")
        high = rope.number("high_freq_factor")
        ramp = (self.original_length * plain / math.tau - low) / (high - low or 1e-9)
        return (plain / _above(0, rope, "factor")).lerp(plain, ramp.clamp(0, 1))


class LongRope(Frequencies):
    """One set of frequencies up to the original length, and another for longer sequences."""

    def prepare(self, plain: Tensor, rope: Config) -> Tensor:
        self.stable_length = self.original_length
        growth = math.log(max(self.factor(rope), 1), max(self.original_length, 2))
        self.gain = rope.number("attention_factor", math.sqrt(1 + growth))
        factors = [_factors(rope, name, len(plain)) for name in ("short_factor", "long_factor")]
        return plain / plain.new_tensor(factors)

    def select(self, horizons: Tensor) -> Tensor:
        is_long = horizons[:, None] > self.original_length
        return torch.where(is_long, self.table[1], self.table[0])


KINDS = {
    "default": Frequencies,
    "linear": LinearScaling,
    "proportional": Proportional,
    "dynamic": Dynamic,
    "yarn": Yarn,
    "llama3": Llama3Scaling,
    "longrope": LongRope,
    "su": LongRope,
}


def read_frequencies(rope: Config, config: Config, head_size: int) -> Frequencies:
    if (kind := rope.text("rope_type", "default")) not in KINDS:
        raise ValueError(f"the rotary kind {kind!r} is not supported; these are: {', '.join(KINDS)}")
    return KINDS[kind](rope, config, head_size)


def extended_length(config: Config) -> int:
    """The length that a model is meant for. Some kinds of scaling leave the unscaled one in the config."""
    rope = config.section("rope_parameters")
    length = config.size("max_position_embeddings")
    if (kind := rope.text("rope_type", "default")) not in ("linear", "dynamic", "yarn"):
        return length
    unscaled = _original_length(rope, config) if kind == "yarn" else length
    return max(length, int(unscaled * rope.number("factor", 1)))


def _original_length(rope: Config, config: Config) -> int:
    name = "original_max_position_embeddings"
    return config.size(name, rope.size(name, config.size("max_position_embeddings")))


def _above(least: float, rope: Config, name: str, default: float | None = None) -> float:
    if (value := rope.number(name, default)) <= least:
        raise ValueError(f"the config's {name} is {value}, but must be above {least}")
    return value


def _factors(rope: Config, name: str, pairs: int) -> list[float]:
    values = rope.get(name)
    if not isinstance(values, list) or len(values) != pairs:
        raise ValueError(f"the config's {name} is {values!r:.60}, but must list {pairs} numbers")
    return [_above(0, Config({name: value}), name) for value in values]
