"""Write the table in families.md from the registry: `python docs/family_table.py`."""

import re
import sys
from pathlib import Path

from zoo.core.config import Config
from zoo.definition.family import Family
from zoo.integrations.vllm.coverage import lacking
from zoo.models import registry

PAGE = Path(__file__).with_name("families.md")


def row(family: type[Family]) -> str:
    docstring = family.__doc__ or sys.modules[family.__module__].__doc__ or ""
    summary = docstring.partition("\n")[0]
    if "generate" not in family.tasks:
        summary += " Does not generate."
    names = ", ".join(f"`{name}`" for name in (family.model_type, *family.architectures))
    small_config = Config(family.complete(family.small({})))
    need = lacking(family(small_config))
    return f"| {names} | {summary} | {need or ''} |"


def table() -> str:
    rows = ["| `model_type`, `architectures` | What it is | vLLM's plugin lacks |", "| --- | --- | --- |"]
    for family in sorted(registry.families(), key=lambda family: family.model_type.lower()):
        if family.__module__.startswith("zoo.models."):
            rows.append(row(family))
    return "\n".join(rows) + "\n"


if __name__ == "__main__":
    PAGE.write_text(re.sub(r"(?m)(^\|.*\n)+", lambda _: table(), PAGE.read_text(), count=1))
