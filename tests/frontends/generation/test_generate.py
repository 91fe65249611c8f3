"""`compiled.generate(...)` gives transformers' results, from engines."""

import copy
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import porosx
from porosx import PorosOptions, PorosWarning
from tests.support.language_models import (
    CONFIGS,
    EXHAUSTIVE,
    cache_in,
    prompts,
    sharing_its_cache,
    tiny,
    transformers,
)

NEW = 8
DETAILS = {"return_dict_in_generate": True, "output_logits": True}
ARCHITECTURES = CONFIGS if EXHAUSTIVE else ["llama", "gemma2", "opt", "t5"]


def both(model, module, **arguments):
    results = []
    for one in (module, model):
        torch.manual_seed(1)
        results.append(one.generate(**{"max_new_tokens": NEW} | arguments))
    return results


def porosx_warnings(caught):
    return [str(one.message) for one in caught if one.category is PorosWarning]


@pytest.mark.parametrize("kind", [kind for kind in ARCHITECTURES if kind != "mamba"])
def test_each_architecture_runs_every_token_in_one_engine(compiled_once, kind):
    model, module = compiled_once(kind)
    calls = [prompts(), {"input_ids": prompts(1)["input_ids"]}, prompts(1, 1)]
    for call in calls:
        got, expected = both(model, module, **call, **DETAILS)
        assert torch.equal(got.sequences, expected.sequences)
        torch.testing.assert_close(got.logits, expected.logits, rtol=1e-3, atol=1e-4)
    before_steps = 2 * model.config.is_encoder_decoder
    assert (module.stats.engine_calls, module.stats.misses) == (len(calls) * (NEW + before_steps), 0)
    assert (module.report.coverage, module.report.check.verdict) == (1, "verified")
    assert len(module.report.segments) == 1 + before_steps  # So prefill and decode share their weights.


def test_layers_may_share_the_keys_and_values_of_earlier_ones():
    model = sharing_its_cache()
    module = porosx.compile(model)
    got, expected = both(model, module, **prompts(), **DETAILS)
    torch.testing.assert_close(got.logits, expected.logits, rtol=1e-3, atol=1e-4)
    assert (module.stats.engine_calls, module.stats.misses) == (NEW, 0)


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9, "num_return_sequences": 2},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "bad_words_ids": [[5]]},
        {"logits_processor": [lambda tokens, scores: scores.roll(1, -1)]},
        {"stopping_criteria": [lambda tokens, scores: tokens[:, -1] % 3 == 0]},
        {"eos_token_id": list(range(20, 40))},
        {"use_cache": False},
        {"cache_implementation": "static"},
    ],
    ids=lambda settings: next(iter(settings)),
)
@pytest.mark.parametrize("kind", ["llama", "gemma2", "t5"])
def test_settings(compiled_once, kind, settings):
    model, module = compiled_once(kind)
    assert torch.equal(*both(model, module, **prompts(), **settings))
    assert module.stats.engine_calls and not module.stats.misses


def test_a_streamer_gets_each_token_as_it_is_made(compiled_once):
    _, module = compiled_once("llama")
    seen = []

    class Streamer:
        def put(self, tokens):
            seen.append((tokens.flatten().tolist(), module.stats.engine_calls))

        def end(self):
            seen.append(([], NEW))

    result = module.generate(**prompts(1), max_new_tokens=NEW, streamer=Streamer())
    assert [token for tokens, _ in seen for token in tokens] == result[0].tolist()
    assert [calls for _, calls in seen] == [*range(NEW + 1), NEW]


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_long_prompt_goes_in_parts_and_the_cache_grows(compiled_once, kind, monkeypatch):
    monkeypatch.setattr("porosx.frontends.generation.caches._LEAST_ROOM", 2)
    model, module = compiled_once(kind)
    assert torch.equal(*both(model, module, **prompts(2, 600)))
    assert module.stats.engine_calls == 3 + NEW - 1
    assert torch.equal(*both(model, module, **prompts(), max_new_tokens=40))


def test_a_prompt_whose_length_sets_the_rotary_frequencies_goes_whole():
    factors = {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "original_max_position_embeddings": 280}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, **factors}
    model = tiny("qwen3", max_position_embeddings=400, rope_parameters=rope)
    module = porosx.compile(model, options=PorosOptions(verify=False))
    for length in (300, 9):
        got, expected = both(model, module, **prompts(1, length), **DETAILS)
        torch.testing.assert_close(got.logits, expected.logits, rtol=1e-3, atol=1e-3)
    assert (module.stats.engine_calls, module.stats.misses) == (2 * NEW, 0)


def test_an_encoder_of_images_is_compiled_at_the_first_call_and_may_pool():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 0, "num_attention_heads": 2}
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.ViTConfig(**sizes, image_size=8, patch_size=4),
        tiny("gpt2").config,
        decoder_start_token_id=1,
    )
    model = transformers.VisionEncoderDecoderModel(config).eval()
    module = porosx.compile(model, options=PorosOptions(verify=False, unconst_ops_thres=0))
    for batch in (1, 3):
        got, expected = both(model, module, pixel_values=torch.randn(batch, 3, 8, 8), **DETAILS)
        torch.testing.assert_close(got.logits, expected.logits, rtol=1e-3, atol=1e-4)
    assert (module.stats.engine_calls, module.stats.misses) == (2 * (NEW + 2), 0)


def test_a_conversation_goes_on_from_the_returned_cache(compiled_once):
    model, module = compiled_once("llama")
    first, expected = both(model, module, **prompts(1), **DETAILS)
    assert type(first) is type(expected) and list(first) == list(expected)
    for ours, theirs in zip(cache_in(first).layers, cache_in(expected).layers, strict=True):
        torch.testing.assert_close((ours.keys, ours.values), (theirs.keys, theirs.values), rtol=0, atol=1e-4)
    tokens = torch.cat([first.sequences, torch.tensor([[7, 8, 9]])], 1)
    call = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "max_new_tokens": NEW}
    whole = model.generate(**call)
    for one, cache in (
        (model, copy.deepcopy(cache_in(first))),
        (module, cache_in(first)),
        (module, cache_in(expected)),
    ):
        assert torch.equal(one.generate(**call, past_key_values=cache), whole)
    assert module.stats.engine_calls == 3 * NEW


@pytest.mark.parametrize(
    ("settings", "reason", "engine_calls"),
    [
        ({"num_beams": 3}, "the cache is copied at each step", NEW),
        ({"output_hidden_states": True}, "output_hidden_states", 0),
        (
            {"input_ids": None, "inputs_embeds": torch.linspace(-1, 1, 864).sin().view(3, 9, 32)},
            "inputs_embeds",
            NEW - 1,
        ),
    ],
    ids=["beams", "hidden states", "embeddings"],
)
def test_what_is_not_accelerated_gives_the_same_with_one_warning(
    compiled_once, settings, reason, engine_calls
):
    model, module = compiled_once("llama")
    module = copy.copy(module)
    call = {name: value for name, value in (prompts() | settings).items() if value is not None}
    with pytest.warns(PorosWarning, match=reason) as caught:
        for _ in range(2):
            got, expected = both(model, module, **call, **DETAILS)
            assert torch.equal(got.sequences, expected.sequences) and list(got) == list(expected)
    assert len(porosx_warnings(caught)) == 1 and module.stats.engine_calls == 2 * engine_calls


def test_a_call_that_asks_for_hidden_states_slows_no_other_that_overlaps_it(compiled_once):
    module = copy.deepcopy(compiled_once("gpt2")[1])

    def meanwhile(tokens, scores):
        module.generate(**prompts(), max_new_tokens=NEW)
        return scores

    with pytest.warns(PorosWarning, match="output_hidden_states"):
        module.generate(
            **prompts(), max_new_tokens=1, output_hidden_states=True, logits_processor=[meanwhile]
        )
    module.generate(**prompts(), max_new_tokens=NEW)
    assert (module.stats.engine_calls, module.stats.misses) == (2 * NEW, 1)


def test_a_model_with_another_kind_of_cache_runs_in_pytorch():
    model = tiny("mamba")
    with pytest.warns(PorosWarning, match=r"generate\(\) is not accelerated.*cache") as caught:
        assert torch.equal(*both(model, module := porosx.compile(model), **prompts(1)))
    assert len(porosx_warnings(caught)) == module.stats.misses == 1
    with pytest.raises(porosx.PorosError, match=r"require_full_compilation.*cache"):
        porosx.compile(model, options=PorosOptions(require_full_compilation=True))


def test_an_earlier_transformers_generates_in_pytorch(monkeypatch):
    model = tiny("gpt2", num_hidden_layers=0)
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.46.0")
    options = PorosOptions(verify=False, unconst_ops_thres=0)
    module = porosx.compile(model, prompts() | {"use_cache": False}, options)
    with pytest.warns(PorosWarning, match=r"not accelerated.*transformers 5"):
        assert torch.equal(*both(model, module, **prompts(), use_cache=False))


def test_a_decode_step_that_differs_from_the_graph_is_caught():
    def only_when_decoding(layer, arguments, result):
        return result * 2 if arguments[0].shape[1] == 1 else result

    model = tiny("gpt2")
    model.transformer.h[0].mlp.register_forward_hook(only_when_decoding)
    with pytest.warns(PorosWarning, match=r"not accelerated.*results differ"):
        assert torch.equal(*both(model, porosx.compile(model), **prompts()))


def test_with_examples_the_step_is_compiled_at_the_first_generate():
    model, tokens = tiny("gpt2"), prompts(1)["input_ids"]
    options = PorosOptions(on_shape_miss="error", verify=False)
    module = porosx.compile(model, {"input_ids": tokens, "use_cache": False}, options)
    module.generation_config.max_new_tokens = NEW
    assert torch.equal(module.generate(tokens), model.generate(tokens, max_new_tokens=NEW))
    module(tokens, use_cache=False)
    assert module.stats.engine_calls == NEW + 1 and "the step has 100% coverage" in module.report.notes[-1]


def test_a_changed_model_is_never_stale(compiled_once):
    model, module = map(copy.deepcopy, compiled_once("gpt2"))
    for one in (model, module):
        one.transformer.ln_f.weight.data.neg_()
    with pytest.warns(PorosWarning, match="ln_f.weight has changed"):
        assert torch.equal(*both(model, module, **prompts()))


def test_the_models_own_errors_come_through(compiled_once):
    _, module = compiled_once("gpt2")
    for tokens, count in (([[5, 64]], 1), ([[5, -1]], 1), ([[5, 6]], 30)):
        with pytest.raises(IndexError):
            module.generate(torch.tensor(tokens), max_new_tokens=count)
    with pytest.raises(ValueError, match="no_such"):
        module.generate(torch.tensor([[5]]), no_such=1)


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_threads_generate_at_once(compiled_once, kind):
    model, module = compiled_once(kind)
    calls = [prompts(1 + index % 3, 4 + index) | {"max_new_tokens": 12} for index in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda call: module.generate(**call), calls))
    assert all(torch.equal(got, model.generate(**call)) for got, call in zip(results, calls, strict=True))
    assert module.stats.engine_calls and not module.stats.misses


def test_bfloat16_keeps_its_type():
    model = tiny("qwen3").bfloat16()
    module = porosx.compile(model)
    got, expected = both(model, module, **prompts(), **DETAILS)
    torch.testing.assert_close(got.logits[0], expected.logits[0], rtol=0.05, atol=0.1)
    assert cache_in(got).layers[0].keys.dtype == torch.bfloat16 and module.stats.engine_calls == NEW


def test_explain_builds_nothing():
    report = porosx.explain(tiny("gpt2"), options=PorosOptions(verify=False))
    assert [segment.region for segment in report.segments] == ["step"]
    assert report.coverage == 1 and report.compile_seconds is None


@pytest.fixture
def tokenizer():
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{index}" for index in range(59))]
    return transformers.BertTokenizer(vocab={word: index for index, word in enumerate(vocabulary)})


def test_the_example(tokenizer, tmp_path, monkeypatch, capsys):
    for part in (tiny("gpt2"), tokenizer):
        part.save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["generate.py", "w1 w2", "--model", str(tmp_path), "--tokens", "4"])
    runpy.run_path(str(Path(__file__).parents[3] / "examples" / "generate.py"))
    assert "same greedy tokens: True; engine calls: 8" in capsys.readouterr().out


def test_a_pipeline_generates_in_the_engines(compiled_once, tokenizer):
    model, module = compiled_once("llama")
    got, expected = (
        transformers.pipeline("text-generation", model=one, tokenizer=tokenizer, device="cpu")(
            "w1 w2", max_new_tokens=NEW, do_sample=False
        )
        for one in (module, model)
    )
    assert got == expected and module.stats.engine_calls == NEW


def test_hooks_on_the_compiled_module_see_every_step(compiled_once):
    _, module = compiled_once("llama")

    def steer(_, args, result):
        result.logits[..., 5] += 100

    with module.register_forward_hook(steer):
        assert (module.generate(**prompts(), max_new_tokens=NEW)[:, -NEW:] == 5).all()
    assert (module.stats.engine_calls, module.stats.misses) == (NEW, 0)


def test_save_pretrained_is_no_change(tmp_path):
    model = tiny("llama")
    model.config.dtype = torch.float32
    module = porosx.compile(model)
    module.save_pretrained(tmp_path)
    assert torch.equal(*both(model, module, **prompts())) and not module.stats.misses


def test_every_field_of_the_generation_config_is_free_to_change():
    model = tiny("llama")
    module = porosx.compile(model)
    for one in (model, module):
        one.generation_config.return_dict_in_generate = one.generation_config.output_scores = True
    got, expected = both(model, module, **prompts())
    assert torch.equal(got.sequences, expected.sequences) and not module.stats.misses
