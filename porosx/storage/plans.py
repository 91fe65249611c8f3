"""`compiled.export_engines`: the raw plans, for programs that do not use porosx."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from porosx import ir
from porosx.calls.signature import dtype_name
from porosx.engines import engine_class
from porosx.errors import FileError
from porosx.ir import engine_call
from porosx.runtime.program import Part, Program
from porosx.storage.bundle import Bundle
from porosx.utils import outputs

MANIFEST = "engines.json"


def export_engines(bundle: Bundle, folder: str | os.PathLike[str]) -> list[Path]:
    """Write each engine's plan, named by its segment, and a manifest. Returns the plans' paths."""
    found = [
        (node.meta["segment"], program, program.parts[node.args[0]])
        for program in bundle.compiled.programs
        for node in program.graph.graph.find_nodes(op="call_function", target=engine_call)
    ]
    found = [
        one
        for one in found
        if one[2].executable is not None and not engine_class(one[2].engine).compiles_at_load
    ]
    if not found:
        raise FileError(f"{bundle.report.model} has no engine with a plan to export; see compiled.report")
    folder = Path(folder).expanduser()
    outputs.check_folder(folder)
    paths, entries = [], []
    for segment, program, part in found:
        engine, weights = engine_class(part.engine), ir.constants(part.graph) if part.graph else ()
        paths.append(folder / f"segment_{segment}{engine.suffix}")
        outputs.write(paths[-1], engine.standalone(part.plan, weights), parents=True)
        about = {"file": paths[-1].name, "segment": segment, "engine": part.engine, "version": part.version}
        entries.append(about | {"inputs": _inputs(part, program)})
    outputs.write(folder / MANIFEST, json.dumps(entries, indent=2).encode())
    return paths


def _inputs(part: Part, program: Program) -> list[dict[str, Any]]:
    signature = program.signature
    if part.graph is None:
        inputs = [(spec.dtype, signature.shape_range(spec)) for spec in signature.tensors]
    else:
        inputs = [(node.meta["val"].dtype, ir.shape_range(node)) for node in ir.placeholders(part.graph)]  # type: ignore[misc]
    return [{"dtype": dtype_name(dtype), **(shapes._asdict() if shapes else {})} for dtype, shapes in inputs]
