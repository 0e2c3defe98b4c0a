"""A call that is made only for what every call does."""

from zoo.rank.runtime import Runtime


def do_nothing(runtime: Runtime, *args: object) -> None:
    """Any call notices a rank that has died, and launched ranks compare the arguments of each."""
