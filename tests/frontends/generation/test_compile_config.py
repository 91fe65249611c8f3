"""transformers' loop over the `torch.compile` backend."""

import pytest
import torch

from porosx.frontends.backend import backend, variants
from tests.support.language_models import prompts, tiny, transformers


@pytest.mark.parametrize(("kind", "graphs"), [("mistral", 2), ("t5", 1)])
def test_neither_a_token_nor_a_prompt_compiles_again(kind, graphs, monkeypatch):
    """A sliding window counts in Python, and has a graph for when it fills. Cross attention is no weight."""
    built, compile_model = [], variants.compile_model

    def recording(*arguments):
        built.append(compile_model(*arguments))
        return built[-1]

    monkeypatch.setattr(variants, "compile_model", recording)
    torch._dynamo.reset()
    model = tiny(kind)
    config = transformers.CompileConfig(backend=backend, mode=None, options={"verify": False})
    config._compile_all_devices = True
    for tokens in prompts(3, 3)["input_ids"].clamp(min=3).split(1):
        got = model.generate(tokens, max_new_tokens=12, cache_implementation="static", compile_config=config)
        assert torch.equal(got, model.generate(tokens, max_new_tokens=12))
    assert len(built) == graphs and sum(one.stats.engine_calls for one in built) == 3 * 11
