"""`scripts/gpu` with only the packages that it claims to need, and in runs that are cut short."""

import os
import re
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
CLAIMED = ["torch", "triton", "transformers", "pytest"]

pytestmark = pytest.mark.slow


def with_their_requirements(names):
    found, wanted = {}, list(names)
    while wanted:
        package = metadata.distribution(wanted.pop())
        if package.name in found:
            continue
        found[package.name] = package
        for requirement in map(Requirement, package.requires or []):
            if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
                wanted.append(requirement.name)
    return found.values()


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """An environment with links to the claimed packages, from which no other can be imported or found."""
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    (site_packages,) = folder.glob("lib/python*/site-packages")
    for package in with_their_requirements(CLAIMED):
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site_packages / name).exists():
                (site_packages / name).symlink_to(package.locate_file(name))
    python = folder / "bin" / "python"
    assert subprocess.run([python, "-c", "import gguf"], capture_output=True).returncode == 1
    return python


def run_script(python, *arguments):
    """Its exit status, and what it printed."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    done = subprocess.run(
        [ROOT / "scripts" / "gpu", *arguments],
        env=environment | {"PYTHON": str(python), "PYTHONPATH": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    return done.returncode, done.stdout


def collected(python, *arguments):
    status, output = run_script(python, *arguments, "--collect-only", "-qq")
    assert status == 0, output
    return re.findall(r"^tests/\S+::.*$", output, re.M)


@pytest.mark.parametrize("part", [pytest.param("kernels", marks=pytest.mark.ci), "models"])
def test_a_bare_host_collects_every_test(bare_python, part):
    tests = collected(bare_python, part)
    assert len(tests) > 50 and tests == collected(sys.executable, part)


def test_the_exact_bits_are_tested_on_a_real_gpu(bare_python):
    tests = collected(bare_python, "models", "-k", "exact_bits")
    assert any("qwen3_next" in test for test in tests) and any("nemotron_h" in test for test in tests)


@pytest.mark.parametrize(
    "arguments",
    [
        ["smoke", "--stand-in"],
        ["bench", "--stand-in"],
        ["kernels", "--stand-in", "-k", "test_integer or test_grouped_products"],
        ["models", "--stand-in", "-k", "tp1-pp1-dp1 or every_quantised or mllama or fp8_cache"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_a_bare_host_runs_each_part(bare_python, arguments):
    status, output = run_script(bare_python, *arguments)
    assert status == 0, output


def test_the_shares_make_up_the_whole(bare_python):
    shares = [collected(bare_python, "smoke", f"--share={number}/2") for number in (1, 2)]
    assert all(shares) and shares[0] + shares[1] == collected(bare_python, "smoke")


@pytest.mark.parametrize("share", ["0/2", "3/2", "half"])
def test_a_share_that_does_not_exist_is_refused(bare_python, share):
    status, output = run_script(bare_python, "smoke", f"--share={share}")
    assert status == pytest.ExitCode.USAGE_ERROR and f"{share!r} is not" in output


@pytest.mark.parametrize("processes", ["0", "2"])
def test_a_run_that_is_out_of_time_fails_with_a_summary(processes):
    status, output = run_script(sys.executable, "smoke", "--stand-in", "--seconds=0", "-n", processes)
    assert status == 1 and "INTERNALERROR" not in output, output
    assert re.search(r"7 tests did not start within 0 s.*--share", output)
