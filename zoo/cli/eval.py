"""`zoo eval`."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Option

import zoo
from loaders.files.atomic_write import write_whole
from loaders.saving.output_checks import check_output
from zoo.cli import options
from zoo.cli.load_flags import Loading, with_load_flags
from zoo.core.terminal import is_first_process


@with_load_flags()
def eval(
    arch: options.Arch,
    tasks: Annotated[list[str], Option(help="lm_eval's tasks, with commas between. May be repeated.")],
    include_path: Annotated[Path | None, Option(help="A folder of your own tasks.")] = None,
    num_fewshot: Annotated[int | None, Option(min=0, help="Examples before each question.")] = None,
    limit: Annotated[int | None, Option(min=1, help="The most questions of each task.")] = None,
    apply_chat_template: Annotated[bool, Option("--apply-chat-template", help="Ask as a chat.")] = False,
    output: Annotated[Path | None, Option(help="A JSON file for the results.")] = None,
    *,
    loading: Loading,
) -> None:
    """Score a model on tasks of the harness lm_eval."""
    if find_spec("lm_eval") is None:
        raise RuntimeError("zoo eval needs lm_eval; run `pip install '.[eval]'` in zoo's folder")
    if output:
        check_output(output)
    if include_path and not include_path.is_dir():
        raise FileNotFoundError(f"there is no folder {include_path}")
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager
    from lm_eval.utils import make_table

    from zoo.integrations.lm_eval import ZooLM

    names = options.comma_separated(tasks)
    manager = TaskManager(include_path=include_path and str(include_path))
    if unknown := [name for name in names if not manager.match_tasks([name])]:
        raise ValueError(f"lm_eval has no task {unknown[0]!r}; `lm_eval ls tasks` lists those it has")
    with zoo.load(arch, **loading) as model:
        options.require_language_model(model, arch)
        results = simple_evaluate(
            ZooLM(model),
            tasks=manager.match_tasks(names),
            num_fewshot=num_fewshot,
            limit=limit,
            apply_chat_template=apply_chat_template,
            task_manager=manager,
            log_samples=False,
        )
    if results and is_first_process():
        print(make_table(results))
        if output:
            write_whole(output, json.dumps(results, indent=2, default=str) + "\n")
