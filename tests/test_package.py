import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def imported_packages(package):
    for file in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module:
                yield node.module.partition(".")[0]


@pytest.mark.parametrize(
    ("package", "above"), [("parallel", {"zoo", "loaders", "transformers"}), ("loaders", {"zoo"})]
)
def test_imports_run_one_way(package, above):
    found = set(imported_packages(package))
    assert "torch" in found and not found & above


@pytest.mark.parametrize("name", ["parallel", "loaders"])
def test_a_users_file_that_shadows_our_package_is_named(tmp_path, name):
    (tmp_path / f"{name}.py").touch()
    result = subprocess.run(
        [sys.executable, "-c", "import zoo"], cwd=tmp_path, capture_output=True, text=True
    )
    assert f"{name}.py shadows zoo's own package" in result.stderr
