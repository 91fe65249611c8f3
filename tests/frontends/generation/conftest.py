import warnings

import pytest

import porosx


@pytest.fixture(autouse=True)
def no_unexpected_warning():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(not accelerated|differs from what)", porosx.PorosWarning)
        yield


@pytest.fixture(scope="package")
def compiled_once():
    """A tiny model and its compiled module, with `stats` at zero. Tests must change neither."""
    from tests.support.language_models import tiny

    made = {}

    def get(kind):
        if kind not in made:
            model = tiny(kind)
            made[kind] = model, porosx.compile(model, options=porosx.PorosOptions(cache_dir=None))
        made[kind][1].stats.reset_calls()
        return made[kind]

    return get
