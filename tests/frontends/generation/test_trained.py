"""Trained models in float32 give eager's greedy tokens exactly."""

import torch

import porosx
from tests.support.language_models import pretrained, transformers

TEXTS = ["translate English to German: The house is wonderful.", "translate English to French: Thank you."]
NEW = 16


def agree(model, call, other_calls):
    module = porosx.compile(model, options=porosx.PorosOptions(verify=False, cache_dir=None))
    call = {**call, "max_new_tokens": NEW, "min_new_tokens": NEW}
    assert torch.equal(module.generate(**call), model.generate(**call))
    assert (module.stats.engine_calls, module.stats.misses) == (NEW + other_calls, 0)


def test_distilgpt2():
    tokenizer = pretrained(transformers.AutoTokenizer, "distilbert/distilgpt2")
    tokenizer.pad_token = tokenizer.eos_token
    call = tokenizer(TEXTS, padding=True, padding_side="left", return_tensors="pt")
    agree(pretrained(transformers.AutoModelForCausalLM, "distilbert/distilgpt2"), call, 0)


def test_t5_small():
    call = pretrained(transformers.AutoTokenizer, "google-t5/t5-small")(
        TEXTS, padding=True, return_tensors="pt"
    )
    agree(pretrained(transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small"), call, 2)


def test_whisper_tiny():
    seconds = torch.arange(48000) / 16000
    sound = torch.sin(2000 * seconds * (1 + seconds)) * torch.sin(9 * seconds)
    features = pretrained(transformers.AutoFeatureExtractor, "openai/whisper-tiny")
    call = {**features(sound.numpy(), sampling_rate=16000, return_tensors="pt"), "language": "en"}
    agree(pretrained(transformers.AutoModelForSpeechSeq2Seq, "openai/whisper-tiny"), call, 2)
