"""Write the table in families.md from the registry: `python docs/family_table.py`."""

import re
import sys
from pathlib import Path

from zoo.core.config import Config
from zoo.integrations.vllm.coverage import lacking
from zoo.models import registry

PAGE = Path(__file__).with_name("families.md")


def table() -> str:
    rows = [
        "| `model_type` | `architectures` | Tasks | In vLLM | What it is |",
        "| --- | --- | --- | --- | --- |",
    ]
    for family in sorted(registry.families(), key=lambda family: family.model_type.lower()):
        if family.__module__.startswith("zoo.models."):
            summary = (family.__doc__ or sys.modules[family.__module__].__doc__ or "").partition("\n")[0]
            names = ", ".join(f"`{name}`" for name in family.architectures)
            need = lacking(family(Config(family.complete(family.small({})))))
            cells = [f"`{family.model_type}`", names, ", ".join(family.tasks)]
            cells += [f"left to vLLM: needs {need}" if need else "plugin", summary]
            rows.append(f"| {' | '.join(cells)} |")
    return "\n".join(rows) + "\n"


if __name__ == "__main__":
    PAGE.write_text(re.sub(r"(?m)(^\|.*\n)+", lambda _: table(), PAGE.read_text(), count=1))
