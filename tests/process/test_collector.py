import gc
import mmap
import platform
import sys
import time
import weakref
from pathlib import Path

import pytest

from porosx.process import collector, keeping_young


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.mark.parametrize("generation", range(3))
def test_a_cycle_is_freed_whatever_collection_it_has_survived(generation):
    with keeping_young() as collect:
        cycle = Cycle()
        alive = weakref.ref(cycle)
        gc.collect(generation)
        del cycle
        collect()
        assert alive() is None


def test_a_nested_block_frees_its_cycles_without_a_full_collection():
    with keeping_young(), keeping_young() as collect:
        alive, full = weakref.ref(Cycle()), gc.get_stats()[2]["collections"]
        collect()
        assert alive() is None
        assert gc.get_stats()[2]["collections"] == full or sys.version_info >= (3, 14)


def test_the_thresholds_are_restored_after_nesting_and_an_error():
    before = gc.get_threshold()
    with pytest.raises(KeyError), keeping_young(), keeping_young():
        raise KeyError
    assert gc.get_threshold() == before


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's malloc")
def test_holes_in_the_heap_are_returned_before_the_block_ends():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    collector.release_memory()
    blocks = [b"x" * size for _ in range(1024) for size in (100_000, 4096)]
    with collector.releasing_memory():
        full, deadline = resident(), time.monotonic() + 30
        del blocks[::2]
        while resident() > full - (50 << 20):
            assert time.monotonic() < deadline
            time.sleep(0.01)
