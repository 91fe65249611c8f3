"""The two parts that only an encoder-decoder has: its encoder, and cross-attention's keys and values."""

import pytest
import torch

import porosx
from tests.support.language_models import tiny, tiny_whisper

pytest.importorskip("transformers")
from porosx.frontends.generation.cross import CrossAttentionCache, quickest_to_trace


@pytest.mark.parametrize("kind", ["t5", "bart", "whisper"])
@torch.no_grad()
def test_cross_attention_runs_only_the_layers_that_write_its_cache(kind):
    model = tiny_whisper()[0] if kind == "whisper" else tiny(kind, num_decoder_layers=2, decoder_layers=2)
    short, states = quickest_to_trace(model, torch.randn(2, 7, 32)), torch.randn(3, 11, 32)
    expected, heads = CrossAttentionCache(model)(states), []
    model.get_output_embeddings().register_forward_hook(lambda *_: heads.append(1))
    torch.testing.assert_close(short(states), expected, rtol=0, atol=0)
    assert not heads


def test_a_decoder_that_changes_the_states_before_its_layers_gives_eagers_tokens():
    model, sounds = tiny_whisper()

    def squash(module, args, kwargs):
        return args, kwargs | {"encoder_hidden_states": kwargs["encoder_hidden_states"].tanh()}

    model.get_decoder().register_forward_pre_hook(squash, with_kwargs=True)
    with torch.no_grad():
        assert type(quickest_to_trace(model, torch.randn(2, 7, 32))) is CrossAttentionCache
    module = porosx.compile(model)
    assert torch.equal(*(one.generate(sounds, max_new_tokens=6) for one in (module, model)))
    assert module.stats.engine_calls and not module.stats.misses


def test_an_encoder_of_speech_is_compiled_once_and_in_advance(device):
    model, sounds = (one.to(device) for one in tiny_whisper())
    module = porosx.compile(model)
    assert "encoder" in {segment.region for segment in module.report.segments}
    before = dict(module._compiled.generation)
    masks = [{}, {"attention_mask": torch.ones(3, 24, dtype=torch.long, device=device)}]
    got = [module.generate(sounds, max_new_tokens=6, **mask) for mask in masks]
    assert module._compiled.generation == before and not module.stats.misses
    assert torch.equal(*got) and (
        got[0].is_cuda or torch.equal(got[0], model.generate(sounds, max_new_tokens=6))
    )


def test_an_encoder_that_reads_its_mask_is_compiled_for_it():
    model, sounds = tiny_whisper()

    def masked(module, args, kwargs):
        mask = kwargs.get("attention_mask")
        return (
            None
            if mask is None
            else (args, kwargs | {"input_features": kwargs["input_features"] * mask[:, None]})
        )

    model.get_encoder().register_forward_pre_hook(masked, with_kwargs=True)
    module, mask = porosx.compile(model), (torch.arange(24) < 9).long().expand(3, -1)
    call = {
        "attention_mask": mask,
        "max_new_tokens": 6,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    got, expected = (one.generate(sounds, **call).logits for one in (module, model))
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3)
    assert len(module._compiled.generation["encoder"]) == 2 and not module.stats.misses
