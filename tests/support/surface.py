"""Enumerates what a program can do with a matrix, for tests that compare a tensor with a twin.

`calls(shape)` tries every public method, operator and property of `torch.Tensor`, and every public
function of `torch` and `nn.init`, with many forms of arguments. It keeps those that work on a plain
tensor. A test makes each call on its own kind of tensor and on a twin, and compares the two:

    for call in calls((6, 4)):
        if problem := difference(call(ours()), call(twin())):
            failures.append(f"{call.name}: {problem}")

Calls run in the caller's gradient mode, so those that write need `no_grad` for a parameter.
"""

import contextlib
import functools
import inspect
import io
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

# These change the process, need another kind of tensor or device, or have no reproducible value.
_SKIPPED = re.compile(
    r"(set|get|use|is|are)_.*(default|thread|determin|autocast|grad_enabled|anomaly|warn|rng).*"
    r"|set_(?!$).*|.*(seed|autocast|cudnn|miopen|mkldnn|fbgemm|quantize|empty|_ptr|_hook).*"
    r"|.*(batch_norm|instance_norm|rnn|lstm|gru|pool|conv|grid_sampler|ctc_loss|segment_reduce).*"
    r"|(fork|wait|compile|compiled_with.*|save|load|from_file|init_num_threads|prepare_.*|sym_.*)"
    r"|(resize|resize_|resize_as|resize_as_|new|storage|storage_type|untyped_storage|typename)"
    r"|(cuda|xpu|ipu|mtia|pin_memory|record_stream|share_memory_|backward|name|volatile)"
    r"|(lu_solve|lu_unpack|ormqr|orgqr|lobpcg|classproperty|import_ir_.*|parse_.*|read_vitals)"
    r"|__(class|del|delattr|delitem|dict|dir|doc|getattribute|getstate|hash|init|init_subclass)__"
    r"|__(module|new|reduce|reduce_ex|repr|str|format|setattr|setstate|sizeof|subclasshook)__"
    r"|__(torch_.*|weakref|annotations|dlpack.*|cuda_.*|firstlineno|static_attributes)__"
)

# The forms of arguments, in the names that `_arguments` gives. A method's first is its tensor.
_FORMS = (
    *("x", "x, 0", "x, 1", "x, 0.5", "x, 0, 1", "x, 0.25, 0.75", "x, 0, 1, 2", "x, (0, 1)"),
    *("x, other", "x, x", "x, row", "x, across", "x, other, other", "x, other, 0.5", "x, shape"),
    *("x, ids", "x, mask", "x, mask, 0.5", "x, mask, other", "x, ids, rows", "x, ids, 0.5"),
    *("x, 0, ids", "x, 0, ids, 0.5", "x, 0, ids, rows", "x, 0, grid", "x, 0, grid, rows"),
    *("x, (ids,), rows", "x, slice(1, 3)", "x, (slice(None), 0)", "x, torch.float64", "x, -1"),
    *("x, dtype=torch.float64", "x, other, square", "x, 0, ids, rows, 'amax'"),
    *("other, x", "across, x", "ids, x", "mask, x, other", "other, mask, x", "other, other, x"),
    *("[x, other]", "other, other, out=x", "other, out=x"),
)


class Call(NamedTuple):
    """One use of a matrix. Its other arguments and its random numbers are the same every time."""

    name: str  # such as "Tensor.index_fill(x, 0, ids, 0.5)"
    function: Callable[..., Any]
    form: str

    def __call__(self, x: Any) -> Any:
        code = _compiled(self.form)
        known = _arguments(tuple(x.shape), x.dtype)
        given = {name: known[name].clone() for name in code.co_names if name in known}
        torch.default_generator.manual_seed(0)
        with warnings.catch_warnings(action="ignore"):
            names = {"f": self.function, "x": x, "torch": torch, "shape": tuple(x.shape)}
            result = eval(code, names | given)
            return list(result) if isinstance(result, Iterator) else result


@functools.cache
def _compiled(form: str) -> Any:
    return compile(f"f({form})", "<call>", "eval")


@functools.cache
def _arguments(shape: tuple[int, ...], dtype: torch.dtype) -> dict[str, torch.Tensor]:
    height, width = shape
    generator = torch.Generator().manual_seed(1)

    def random(*size: int) -> torch.Tensor:
        return (torch.rand(size, generator=generator) + 0.25).to(dtype)

    ids = torch.tensor([1, height - 1])
    return {
        "other": random(height, width),
        "across": random(width, height),
        "square": random(width, width),
        "row": random(width),
        "rows": random(2, width),
        "mask": random(height, width) > 0.75,
        "ids": ids,
        "grid": ids[:, None].repeat(1, width),
    }


def _method(name: str) -> Callable[..., Any]:
    return lambda x, *args, **options: getattr(x, name)(*args, **options)


def _candidates() -> Iterator[Call]:
    for name in dir(torch.Tensor):
        if _SKIPPED.fullmatch(name) or (name.startswith("_") and not name.endswith("__")):
            continue
        if not callable(getattr(torch.Tensor, name)):
            yield Call(f"Tensor.{name}", functools.partial(lambda n, x: getattr(x, n), name), "x")
            continue
        for form in _FORMS:
            if not form.startswith(("[", "ids", "mask")) and "out=" not in form:
                yield Call(f"Tensor.{name}({form})", _method(name), form)
    for prefix, module in (("torch", torch), ("nn.init", nn.init)):
        for name, function in sorted(vars(module).items()):
            if inspect.isroutine(function) and not (name[0] == "_" or _SKIPPED.fullmatch(name)):
                yield from (Call(f"{prefix}.{name}({form})", function, form) for form in _FORMS)


def sample(shape: tuple[int, int] = (6, 4), dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Return the plain matrix on which calls are tried, whose values lie between 0.1 and 0.9."""
    return (torch.rand(shape, generator=torch.Generator().manual_seed(2)) * 0.8 + 0.1).to(dtype)


@functools.cache
def calls(shape: tuple[int, int] = (6, 4), forms: int = 3) -> list[Call]:
    """Return the calls that work on a plain matrix, with at most `forms` of each function.

    Beyond those, each function has one form in which the matrix is not the first argument.
    """
    found, counts, plain = [], dict[tuple[str, bool], int](), sample(shape)
    with torch.random.fork_rng(devices=[]), contextlib.redirect_stdout(io.StringIO()):
        for call in _candidates():
            key = call.name.partition("(")[0], call.form.startswith("x")
            if counts.get(key, 0) >= (forms if key[1] else 1):
                continue
            try:
                first = call(plain.clone())
                if first is NotImplemented or difference(first, call(plain.clone())):
                    continue
            except Exception:
                continue
            found.append(call)
            counts[key] = counts.get(key, 0) + 1
    return found


def difference(actual: Any, expected: Any, tolerance: float = 1e-5) -> str | None:
    """Return how a result differs from the twin's, or None. Classes and layouts may differ."""
    if isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray):
        actual, expected = torch.tensor(actual), torch.tensor(expected)
    if isinstance(expected, torch.Tensor) and isinstance(actual, torch.Tensor):
        actual, expected = (x.detach().to_dense() for x in (actual, expected))
    elif isinstance(expected, list | tuple) and isinstance(actual, list | tuple):
        if len(actual) != len(expected):
            return f"has {len(actual)} items, not {len(expected)}"
        found = (difference(a, b, tolerance) for a, b in zip(actual, expected, strict=True))
        return next(filter(None, found), None)
    elif not (isinstance(expected, float | complex) and type(actual) is type(expected)):
        is_same = not isinstance(actual, torch.Tensor | np.ndarray) and actual == expected
        return None if is_same is True else f"is {actual!r}, not {expected!r}"
    elif actual == expected:
        return None
    is_alike = isinstance(expected, torch.Tensor) and actual.dtype == expected.dtype
    if is_alike and torch.equal(actual, expected):
        return None
    try:
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    except AssertionError as error:
        return " ".join(str(error).split())
    return None
