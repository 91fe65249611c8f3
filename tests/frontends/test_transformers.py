"""A compiled module stands in for a Hugging Face model."""

import pytest
import torch

from tests.support.small import compiled

transformers = pytest.importorskip("transformers")
SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


@pytest.fixture
def tokenizer():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
    return transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})


def test_a_pipeline_runs_in_the_engines(tokenizer):
    config = transformers.BertConfig(**SIZES, initializer_range=0.5)
    model = transformers.BertForSequenceClassification(config).eval()
    module = compiled(model, tokenizer("good film", return_tensors="pt"))
    got, expected = (
        transformers.pipeline("text-classification", model=one, tokenizer=tokenizer, device="cpu")("bad film")
        for one in (module, model)
    )
    assert got == [{"label": expected[0]["label"], "score": pytest.approx(expected[0]["score"], rel=1e-4)}]
    assert module.stats.engine_calls and not module.stats.misses


def test_a_sentence_transformer_encodes_in_the_engines(tokenizer, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    transformers.BertModel(transformers.BertConfig(**SIZES)).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    model, texts = library.SentenceTransformer(str(tmp_path), device="cpu"), ["good film", "bad bad film"]
    module = compiled(model.eval(), (model.preprocess(texts),))
    torch.testing.assert_close(module.encode(texts), model.encode(texts))
    assert (module.stats.engine_calls, module.stats.misses) == (1, 0)
