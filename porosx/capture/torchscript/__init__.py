"""Capture of ScriptModules: straight-line stretches become graphs, and the rest stays in TorchScript."""

from porosx.capture.torchscript.building import module_of
from porosx.capture.torchscript.capture import capture_script
from porosx.capture.torchscript.shell import ScriptShell

__all__ = ["ScriptShell", "capture_script", "module_of"]
