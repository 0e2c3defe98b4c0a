"""The check that a model was loaded for the task that a call needs."""

from zoo.definition.blueprint import Blueprint


def require_task(blueprint: Blueprint, task: str, *, for_call: str) -> None:
    loaded = blueprint.task.name
    if loaded != task:
        raise ValueError(
            f"{for_call} needs a model loaded with task={task!r}, but this one has task={loaded!r}"
        )
