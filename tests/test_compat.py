import subprocess
import sys

SCRIPT = """
import sys, torch, torch._dynamo
del torch._C._dynamo.guards._empty_strided_cuda, torch._C._DisableAutocast, torch._sym_log2
del torch._prims_common.is_contiguous_or_false, torch.utils._sympy.printers.PythonPrinter
import porosx
try:
    porosx.compile(torch.nn.Linear(2, 2).eval(), torch.ones(2))
except porosx.PorosError as error:
    print(error)
"""


def test_a_missing_private_name_fails_where_it_is_used_and_not_at_import():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True)
    assert "lacks torch._C._DisableAutocast" in result.stdout
