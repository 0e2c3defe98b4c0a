"""Imports run one way, whether a statement or a string names the module."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

# Each may import only itself and those before it. "zoo" stands for the files at the top of that package.
ORDER = """
    parallel loaders
    zoo.core zoo.kernels zoo.blocks zoo.text zoo.definition zoo.models zoo.checkpoint zoo.planning
    zoo.engine zoo.training zoo.rank
    zoo.data zoo.client zoo.server zoo.api
    zoo.verification zoo.finetuning zoo.integrations zoo zoo.cli
""".split()  # noqa: SIM905

# A whole string such as "zoo.server.app", "zoo.server:start" or the "zoo.cli." of an f-string, or an
# import statement in a program for `python -c`.
_OURS = r"(?:zoo|loaders|parallel)"
_NAMED_IN_A_STRING = re.compile(rf"^({_OURS}\.\w[\w.]*)(?::\w*)?$|\b(?:import|from) ({_OURS}\.[\w.]+)")


def imported_modules(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"the import of {node.module} is relative"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from (whole or stated for whole, stated in _NAMED_IN_A_STRING.findall(node.value))
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            yield from (name.value for name in node.args if isinstance(name, ast.Constant))


def imports_in(folder):
    path = ROOT / folder.replace(".", "/")
    files = [path / "__init__.py"] if folder == "zoo" else path.rglob("*.py")
    return [(file.name, module) for file in files for module in imported_modules(file.read_text())]


def place(module):
    """The position in ORDER of the folder that holds a module, or -1 if it is not ours."""
    homes = [home for home in ORDER if f"{module}.".startswith(f"{home}.")]
    return ORDER.index(max(homes, key=len)) if homes else -1


@pytest.mark.parametrize("folder", ORDER)
def test_imports_run_one_way(folder):
    found = imports_in(folder)
    assert found
    assert [(file, module) for file, module in found if place(module) > place(folder)] == []


@pytest.mark.parametrize(
    "source",
    [
        "import zoo.server.app",
        "def later():\n    from zoo import server",
        "import_module('zoo.server.app')",
        "importlib.import_module(f'zoo.server.{name}')",
        "__import__('zoo')",
        "pkgutil.resolve_name('zoo.server.app:make_app')",
        "HOMES = {'start': 'zoo.server.app'}",
        "run(['python', '-c', 'import sys; from zoo.server import app'])",
    ],
)
def test_every_way_to_import_upward_is_seen(source):
    assert max(map(place, imported_modules(source))) > place("zoo.client")


def test_the_order_names_every_folder():
    folders = {f"zoo.{file.parent.name}" for file in ROOT.glob("zoo/*/__init__.py")}
    assert folders == {folder for folder in ORDER if folder.startswith("zoo.")}
    assert {file.name for file in ROOT.glob("zoo/*.py")} == {"__init__.py", "__main__.py"}


def test_splitting_knows_nothing_of_transformers():
    assert not [module for _, module in imports_in("parallel") if module.startswith("transformers")]


@pytest.mark.parametrize("name", ["parallel", "loaders"])
def test_a_users_file_that_shadows_our_package_is_named(tmp_path, name):
    (tmp_path / f"{name}.py").touch()
    result = subprocess.run(
        [sys.executable, "-c", "import zoo"], cwd=tmp_path, capture_output=True, text=True
    )
    assert f"{name}.py shadows zoo's own package" in result.stderr
