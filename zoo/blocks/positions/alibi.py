"""ALiBi: positions as a penalty on distant keys."""


def alibi_slopes(heads: int) -> tuple[float, ...]:
    """Each head's slope. Heads beyond a power of two take every other slope of the next power's."""
    power_of_two = 1 << (heads.bit_length() - 1)
    steps = [*range(2, 2 * power_of_two + 1, 2), *range(1, 2 * (heads - power_of_two), 2)]
    return tuple(2 ** (-4 * step / power_of_two) for step in steps)
