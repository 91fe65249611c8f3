"""What storage reads and writes."""

from __future__ import annotations

from typing import NamedTuple

from porosx.options import PorosOptions
from porosx.report.report import Report
from porosx.runtime.compiled import Compiled


class Bundle(NamedTuple):
    compiled: Compiled
    report: Report
    options: PorosOptions
