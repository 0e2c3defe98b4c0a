import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


# Each may import only those before it. Those after `zoo` itself may use the whole package.
FOLDERS = "core kernels blocks text definition models loading engine training rank api"
ORDER = ["parallel", "loaders"] + [
    f"zoo.{name}"
    for name in [
        "core",
        "kernels",
        "blocks",
        "text",
        "definition",
        "models",
        "loading",
        "engine",
        "training",
        "rank",
        "api",
    ]
]
ORDER += ["zoo", "zoo.server", "zoo.integrations", "zoo.cli"]


def imported_modules(folder):
    for file in (ROOT / folder.replace(".", "/")).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from ((file, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{file} has a relative import"
                yield from ((file, f"{node.module}.{alias.name}") for alias in node.names)


def place(module):
    """The position in ORDER of the folder that holds a module, or -1 if it is not ours."""
    homes = [home for home in ORDER if f"{module}.".startswith(f"{home}.")]
    return ORDER.index(max(homes, key=len)) if homes else -1


@pytest.mark.parametrize("folder", [folder for folder in ORDER if folder != "zoo"])
def test_imports_run_one_way(folder):
    found = list(imported_modules(folder))
    assert found
    assert [(file.name, module) for file, module in found if place(module) > place(folder)] == []


def test_the_order_names_every_folder():
    folders = {f"zoo.{file.parent.name}" for file in ROOT.glob("zoo/*/__init__.py")}
    assert folders == {folder for folder in ORDER if folder.startswith("zoo.")}
    assert {file.name for file in ROOT.glob("zoo/*.py")} == {"__init__.py", "__main__.py"}


def test_splitting_knows_nothing_of_transformers():
    assert not [module for _, module in imported_modules("parallel") if module.startswith("transformers")]


@pytest.mark.parametrize("name", ["parallel", "loaders"])
def test_a_users_file_that_shadows_our_package_is_named(tmp_path, name):
    (tmp_path / f"{name}.py").touch()
    result = subprocess.run(
        [sys.executable, "-c", "import zoo"], cwd=tmp_path, capture_output=True, text=True
    )
    assert f"{name}.py shadows zoo's own package" in result.stderr
