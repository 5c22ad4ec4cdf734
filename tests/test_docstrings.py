"""Runs the examples in the docstrings.

pytest's own search would miss those of public names, whose `__module__` is not where they stand.
"""

import doctest
import importlib
import inspect
import pkgutil

import pytest

import rowsparse as rs


def examples():
    """Return the docstrings of all our classes, methods and functions that have examples."""
    found, finder = {}, doctest.DocTestFinder()
    for info in pkgutil.walk_packages(rs.__path__, "rowsparse."):
        if not info.name.startswith("rowsparse.backends.gpu."):  # which needs Triton
            for x in vars(importlib.import_module(info.name)).values():
                is_code = inspect.isclass(x) or inspect.isfunction(x)
                if is_code and x.__module__.startswith("rowsparse"):
                    tests = finder.find(x, f"{x.__module__}.{x.__qualname__}", False, {})
                    found |= {test.name: test for test in tests if test.examples}
    return {name: x for name, x in found.items() if "_class" not in name}  # as `_torch_class`


EXAMPLES = examples()


def test_every_public_function_has_an_example():
    functions = [name for name in rs.__all__ if inspect.isfunction(getattr(rs, name))]
    assert [name for name in functions if f"rowsparse.{name}" not in EXAMPLES] == []


@pytest.mark.parametrize("name", sorted(EXAMPLES))
def test_the_example_of_a_docstring(name):
    assert not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(EXAMPLES[name]).failed
