"""A compiled module stands in for a Hugging Face model."""

import pytest
import torch

from porosx import PorosWarning
from tests.support.small import compiled

transformers = pytest.importorskip("transformers")
SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def test_a_pipeline_runs_in_the_engines():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
    tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    config = transformers.BertConfig(**SIZES, initializer_range=0.5)
    model = transformers.BertForSequenceClassification(config).eval()
    module = compiled(model, tokenizer("good film", return_tensors="pt"))
    got, expected = (
        transformers.pipeline("text-classification", model=one, tokenizer=tokenizer, device="cpu")("bad film")
        for one in (module, model)
    )
    assert got == [{"label": expected[0]["label"], "score": pytest.approx(expected[0]["score"], rel=1e-4)}]
    assert module.stats.engine_calls and not module.stats.misses


def test_generate_gives_the_models_answer_with_one_warning():
    model, prompt = (
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).eval(),
        torch.tensor([[5, 6]]),
    )
    module = compiled(model, {"input_ids": prompt, "use_cache": False}, on_shape_miss="error")
    with pytest.warns(PorosWarning, match=r"generate\(\) is not accelerated") as caught:
        for length in (2, 4):
            expected = model.generate(prompt, max_new_tokens=length)
            assert torch.equal(module.generate(prompt, max_new_tokens=length), expected)
    assert [one.category for one in caught].count(PorosWarning) == 1
    module(prompt, use_cache=False)
    assert module.stats.engine_calls
