"""The stubs, the docstrings and the examples."""

import doctest
import inspect
import os
import subprocess
import sys

import pytest
from support import REPOSITORY

import fencepost


def run(*arguments, **options):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()


def test_the_stubs_match_the_native_module(tmp_path):
    environment = {**os.environ, "MYPYPATH": str(REPOSITORY / "python")}
    output = run("-m", "mypy.stubtest", "fencepost._native", cwd=tmp_path, env=environment)
    assert output[-1].startswith("Success")


def test_the_front_page_runs():
    failed, attempted = doctest.testmod(fencepost)
    assert (failed, attempted > 0) == (0, True)


@pytest.mark.parametrize(
    "module", [fencepost, fencepost.transaction, fencepost.asyncio, fencepost.asyncio.transaction]
)
def test_all_that_is_public_has_a_docstring(module):
    for name in module.__all__:
        item = getattr(module, name)
        assert item.__doc__, name
        methods = inspect.getmembers(item, inspect.isfunction) if inspect.isclass(item) else []
        for method, function in methods:
            assert method.startswith("_") or inspect.getdoc(function), f"{name}.{method}"


def test_the_flash_sale_sells_exactly_its_stock(tmp_path):
    example = REPOSITORY / "python/examples/flash_sale.py"
    unlocked, locked = run(example, f"local:{tmp_path}", "--stock", "40")
    assert unlocked.startswith("without a lock: sold ")
    assert locked == "with a lock: sold 40 of 40"


def test_the_recharge_callback_credits_once():
    assert run(REPOSITORY / "python/examples/recharge.py") == [
        "8 copies of one callback: 1 credited, 7 replayed",
        "the same payment with another amount: HTTP 409",
        "balance: 500 cents",
    ]
