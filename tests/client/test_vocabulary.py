"""Every function that the client has the ranks run can be named to a host that has no key."""

import ast
import importlib
from pathlib import Path

import zoo
from zoo.client.vocabulary import CALLS

# For each way to make a call, the place of the ranks' function among its arguments.
PLACES = {"client.call": 0, "_client.call": 0, "self.call": 0, "apply_change": 1, "_invoke": 1}


def called_functions(file):
    name = ".".join(file.relative_to(Path(zoo.__file__).parents[1]).with_suffix("").parts)
    for node in ast.walk(ast.parse(file.read_text())):
        for ending, place in PLACES.items():
            if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(ending):
                expression = ast.unparse(node.args[place])
                names = vars(importlib.import_module(name))
                if expression.partition(".")[0] in names:  # any other is a parameter
                    yield eval(expression, names)


def test_the_vocabulary_has_every_call_of_the_client():
    root = Path(zoo.__file__).parent
    files = [file for folder in ("client", "server", "api") for file in (root / folder).rglob("*.py")]
    called = {function for file in files for function in called_functions(file)}
    assert len(called) > 15
    # Only a caller of workers asks for a receipt. A launched rank reads its own.
    assert {function.__name__ for function in called - set(CALLS)} == {"receipt_for"}
