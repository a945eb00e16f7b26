"""Compile every kernel for the host into one object file: `python -m forebay.backends.cpu.kernels OUTPUT`."""

import importlib
import os
import sys
from pathlib import Path

from llvmlite import binding as llvm
from rich.console import Console
from rich.progress import track

from forebay.backends.cpu.library import Build, save
from forebay.backends.cpu.target import host

# Numba reports an exception through its runtime, which the engine does not load. No kernel raises one.
NO_EXCEPTIONS = """
declare void @llvm.trap()
define void @numba_gil_ensure(ptr %state) {
    call void @llvm.trap()
    unreachable
}
"""


def compile_kernels() -> Build:
    target = host()
    # Numba reads these when first imported. It only translates here: the optimizer runs once, on the whole.
    os.environ.update(NUMBA_CPU_NAME=target.cpu, NUMBA_CPU_FEATURES=target.features, NUMBA_OPT="0")
    os.environ.update(NUMBA_DISABLE_JIT="0", NUMBA_BOUNDSCHECK="0", NUMBA_DEBUGINFO="0")
    import numba

    from forebay.backends.cpu.kernels.native import ENTRIES, OPTIONS

    for name in ("attention", "linear", "norm", "runner", "sampling"):
        importlib.import_module(f"{__package__}.{name}")

    module = llvm.parse_assembly(NO_EXCEPTIONS)
    for name, entry in track(ENTRIES.items(), "Compiling kernels", console=Console(stderr=True)):
        compiled = numba.cfunc(entry.signature, **OPTIONS)(entry.function)
        part = llvm.parse_assembly(compiled.inspect_llvm())
        part.get_function(compiled.native_name).name = f"forebay_{name}"
        module.triple, module.data_layout = part.triple, part.data_layout
        module.link_in(part)
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and not symbol.name.startswith("forebay_"):
            symbol.linkage = llvm.Linkage.internal

    machine = llvm.Target.from_triple(module.triple).create_target_machine(
        target.cpu, target.features, opt=3, reloc="pic", codemodel="small"
    )
    tuning = llvm.create_pipeline_tuning_options(speed_level=3)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return Build(machine.emit_object(module), {name: entry.parameters for name, entry in ENTRIES.items()})


if __name__ == "__main__":
    save(compile_kernels(), Path(sys.argv[1]))
