import gc
import weakref

import pytest

from porosx.process import keeping_young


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


def test_the_thresholds_are_restored_after_nesting_and_an_error():
    before = gc.get_threshold()
    with pytest.raises(KeyError), keeping_young(), keeping_young():
        raise KeyError
    assert gc.get_threshold() == before
