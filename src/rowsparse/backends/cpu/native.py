"""Turns LLVM IR into machine code in this process, through the disk cache."""

import hashlib
import os
import sys
import threading
from collections.abc import Callable
from functools import cache

import llvmlite
import llvmlite.binding as llvm

from rowsparse.backends.cpu.cache import cached

_lock = threading.RLock()
_loaded: dict[str, int] = {}

if sys.platform != "win32":  # a child must not inherit a half-finished compilation
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


@cache
def host() -> tuple[str, str, str]:
    """Return this machine's target triple, processor name and processor features."""
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot read them on every system, and then goes by the name.
        features = ""
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


def is_x86() -> bool:
    """Return whether this machine is x86-64."""
    return host()[0].startswith("x86_64")


def converts_float16() -> bool:
    """Return whether the processor has instructions that convert between float16 and float32."""
    triple, _, features = host()
    return "+f16c" in features or triple.startswith(("aarch64", "arm64"))


def _machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, processor, features = host()
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(processor, features, opt=3, jit=True)


@cache
def _engine() -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly("", llvm.create_context()), _machine())


def _compile(text: str, entry: str, symbol: str) -> bytes:
    """Compile LLVM IR to object code that exports only the function `entry`, renamed `symbol`."""
    machine = _machine()
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for value in [*module.functions, *module.global_variables]:
        if value.name == entry:
            value.name = symbol
        elif not value.is_declaration:
            value.linkage = "internal"
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = False  # the IR has its vectors already
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


def function_address(source: str, generate: Callable[[], tuple[str, str]]) -> int:
    """Return the address of a compiled function, which the text `source` must fully determine.

    `generate` is called only on a cache miss, and returns LLVM IR and the function's name in it.
    """
    identity = repr((source, host(), llvmlite.__version__))
    symbol = "k" + hashlib.sha256(identity.encode()).hexdigest()[:32]
    with _lock:
        if symbol not in _loaded:
            code = cached(symbol, lambda: _compile(*generate(), symbol))
            engine = _engine()
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _loaded[symbol] = engine.get_function_address(symbol)
        return _loaded[symbol]
