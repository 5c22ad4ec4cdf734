"""Every public name of a release still exists, and still takes the arguments that it took."""

import importlib.metadata
import json
from pathlib import Path

import pytest

import rowsparse as rs
from tests.releases.recording import PUBLIC_MODULES, arguments_of, picklable_by_name, public_objects

RECORDS = sorted(Path(__file__).parent.glob("*/interface.json"))
BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def accepts_every_call(new, old):
    """Return whether `new` only adds optional arguments to `old`, after those given by position."""
    positional = [argument for argument in old if argument[1] in BY_POSITION]
    added = [argument for argument in new if argument not in old]
    return (
        new[: len(positional)] == positional
        and all(argument in new for argument in old)
        and all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    )


@pytest.mark.parametrize("record", RECORDS, ids=lambda path: path.parent.name)
def test_released_names_and_arguments(record):
    released, today = json.loads(record.read_text()), public_objects()
    assert sorted(released.keys() - today.keys()) == []
    for kind in ("Embedding", "EmbeddingBag"):  # These took `*args`, and passed them on.
        passed_on = released[f"rowsparse.torch.{kind}.forward"]
        released[f"rowsparse.torch.distributed.Sharded{kind}.forward"] = passed_on
    for argument in released.get("rowsparse.torch.EmbeddingCollection", ()):
        if argument[0] == "stack":  # whose default has changed, as the changelog says
            argument[2] = "False"
    for kind in ("DynamicEmbedding", "DynamicEmbeddingBag"):
        for argument in released.get(f"rowsparse.torch.{kind}", ()):
            if argument[0] == "seed":  # likewise
                argument[2] = "None"
    changed = [
        name
        for name, arguments in released.items()
        if arguments is not None and not accepts_every_call(arguments_of(today[name]), arguments)
    ]
    assert changed == []


@pytest.mark.parametrize(
    ("new", "accepted"),
    [
        (lambda x, axis=0, out=None: 0, True),
        (lambda x, axis=1: 0, False),
        (lambda y, axis=0: 0, False),
        (lambda x, out=None, axis=0: 0, False),
        (lambda x, axis=0, *, out: 0, False),
    ],
)
def test_the_comparison_notices_a_break(new, accepted):
    assert accepts_every_call(arguments_of(new), arguments_of(lambda x, axis=0: 0)) is accepted


def test_the_version_is_the_installed_one():
    assert rs.__version__ == importlib.metadata.version("rowsparse")


def test_public_classes_and_functions_have_a_public_path():
    found = {x.__module__ for x in picklable_by_name().values()} - {"_operator"}
    assert found <= set(PUBLIC_MODULES)
