"""The pytest plugin of `make gpu`: which tests run on the card, in what order, and for how long.

The tests of `tests/torch` name no device, so they run with CUDA as PyTorch's default device, and
their tensors choose the backend. Without a card they are rehearsed in Triton's interpreter.
"""

import os
import signal
import time
from collections import Counter
from contextlib import nullcontext
from fnmatch import fnmatchcase

import pytest
import torch

import rowsparse as rs

HAS_CARD = torch.cuda.is_available()
COMPILE = torch.compile

# Patterns of the tests' ids below `tests/`, the most valuable first. All other tests that are
# marked `triton` follow.
ORDER = [
    "backends/gpu/test_devices.py",
    "backends/gpu/test_waits.py",
    "backends/gpu/test_training.py",
    "torch/optim/test_optimizers.py",
    "torch/optim/test_catch_up.py",
    "torch/modules/test_embedding.py",
    "torch/modules/test_collection.py",
    "torch/optim/test_clipping.py",
    "backends/gpu/",
    "torch/modules/test_conversion.py",
    "torch/optim/test_replay.py",
    "torch/dense_compat/test_hook.py",
    "torch/dense_compat/test_gradient.py",
    "torch/dense_compat/test_aliases.py",
    "torch/modules/test_mixed_collection.py",
    "torch/modules/test_dynamic.py",
    "torch/modules/test_features.py",
    "torch/modules/test_top_k.py",
    "torch/persistence/test_checkpoint.py",
    "torch/optim/test_layerwise.py",
    "torch/lookup/test_indexed_weight.py",
    "torch/test_random_programs.py",
    "torch/lookup/test_operator.py",
]
RUN_WHOLE = 3  # so many of the first entries run all their cases at once

# Patterns of the names of those tests in `tests/torch` that are left out.
LEFT_OUT = [
    # They give a table's memory to NumPy, or take it from there.
    "test_against_the_paper*numpy",
    "test_a_view_that_is_kept_is_current*numpy",
    "test_a_view_that_is_kept_is_current*dlpack",
    "test_a_kept_view_follows_unscaling_and_zeroing*numpy",
    "test_the_source_of_a_table_does_not_count*-array",
    "test_the_source_of_a_table_does_not_count*-file",
    "test_a_source_that_cannot_be_left_is_the_trained_table*file",
    "test_a_source_that_cannot_be_left_is_the_trained_table*stepped",
    "test_an_array_that_is_assigned_in_the_middle_of_training_is_current",
    "test_steps_and_views_stay_right_if_holders_cannot_be_counted",
    # They are about the CPU's threads, memory or launches, or start another process.
    "test_thread_counts_change_no_bit",
    "test_forked_workers_can_look_up",
    "test_shared_memory_and_forked_children",
    "test_adagrad_shares_its_state",
    "test_training_goes_on_in_files_with_the_same_results",
    "test_modules_stay_in_the_folder_and_meta_ones_get_there",
    "test_a_subclass_with_its_own_forward_is_sharded_in_its_folder",
    "test_a_parameter_moves_and_can_move_again",
    "test_frozen_tied_hooked_and_file_backed_tables",
    "test_a_move_that_fails_changes_nothing",
    "test_what_is_not_supported_raises",
    "test_a_step_allocates_nothing_the_size_of_the_table",
    "test_unstacked_tables_are_read_in_place_whatever_their_strides",
    "test_the_number_of_launches_does_not_grow_with_the_tables",
    "test_checkpoints_load_without_rowsparse",
    # PyTorch's own indexing meets the bad id, which on CUDA is a device-side assertion.
    "test_an_id_out_of_range_raises",
    # On CUDA a backward pass runs in another thread, which the interrupt does not reach.
    "test_an_interrupted_backward_pass_leaves_the_old_sum_or_the_new",
    # It compares saved keys, which are on the CPU, with keys on the default device.
    "test_a_random_program_equals_its_dense_twin*dynamic",
    # They train on keys that are on the CPU, or compare with tensors that come back there.
    "test_a_run_goes_on_unstacked_in_a_folder_and_compiled",
    "test_what_does_not_fit_is_named_and_changes_nothing",
    "test_a_failed_save_leaves_the_earlier_checkpoint_and_no_files",
    "test_extra_comes_back_as_it_was",
    # They take thousands of steps.
    "test_long_runs_keep_their_size_and_count_in_64_bits",
    "runTest",
]
if HAS_CARD and not torch.backends.cuda.is_built():  # A simulated card lacks Inductor and resizing.
    LEFT_OUT += ["*inductor", "test_a_weight_whose_memory_has_been_freed_is_refused"]


def matches(text, pattern):
    return fnmatchcase(text, f"{pattern}*")


def rank(item):
    """Return the place of a test in `ORDER`, or None if it does not run."""
    path = item.nodeid.removeprefix("tests/")
    if path.startswith("torch/") and any(matches(item.name, x) for x in LEFT_OUT):
        return None
    last = len(ORDER) if item.get_closest_marker("triton") else None
    return next((k for k, pattern in enumerate(ORDER) if matches(path, pattern)), last)


def pytest_addoption(parser):
    parser.addoption("--seconds", type=float, help="skip the tests that have not begun by then")
    parser.addoption("--seconds-each", type=float, help="the longest that one test may take")
    parser.addoption("--cases", type=int, help="run at most so many cases of each test")


def pytest_configure(config):
    if (seconds := config.getoption("seconds")) is not None:  # Workers inherit the deadline.
        os.environ.setdefault("ROWSPARSE_TESTS_END", str(time.time() + seconds))


def pytest_collection_modifyitems(config, items):
    """Run one case of every test before a second of any, so that a short run is still broad."""
    cases, places, most = Counter(), {}, config.getoption("cases")
    for item in items:
        if (place := rank(item)) is not None:
            case = cases[test := item.nodeid.partition("[")[0]]
            cases[test] += 1
            if most is None or case < most:
                places[item] = (0 if place < RUN_WHOLE else case), place
    config.hook.pytest_deselected(items=[item for item in items if item not in places])
    items[:] = sorted(places, key=places.get)


def pytest_runtest_setup(item):
    if time.time() > float(os.environ.get("ROWSPARSE_TESTS_END", "inf")):
        pytest.skip("the time for the tests had run out")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    def stop(*_):
        if HAS_CARD:
            pytest.fail("the test took too long")
        pytest.skip("too long for the interpreter")

    before = signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, item.config.getoption("seconds_each") or 0)
    try:
        return (yield)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def pytest_runtest_logfinish():
    """End a worker after a CUDA error, which would fail all its later tests. Another takes over."""
    if "PYTEST_XDIST_WORKER" in os.environ and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


class WithoutDefaultDevice:
    """Calls a compiled model outside the default device, under which Dynamo fails on a table."""

    def __init__(self, compiled):
        self._compiled = compiled

    def __getattr__(self, name):
        return getattr(self._compiled, name)

    def __call__(self, *args, **options):
        with torch.overrides._pop_mode_temporarily():
            return self._compiled(*args, **options)


@pytest.fixture(autouse=True)
def _on_the_card(request, monkeypatch):
    """Make the tensors of a test in `tests/torch` on the card, and move its module's there."""
    if not request.node.nodeid.startswith("tests/torch/"):
        yield
        return
    device = torch.device("cuda:0" if HAS_CARD else "cpu")
    for name, x in list(vars(request.module).items()):
        if isinstance(x, torch.Tensor):
            monkeypatch.setattr(request.module, name, x.to(device))
    monkeypatch.setattr(torch, "compile", lambda *a, **k: WithoutDefaultDevice(COMPILE(*a, **k)))
    with device, nullcontext() if HAS_CARD else rs.use_backend("triton"):
        yield
