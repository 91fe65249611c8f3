"""A loaded Hugging Face model goes where the original did."""

import io
import os
import subprocess
import sys
import zipfile

import pytest
import torch

import porosx
from porosx.errors import ShapeMissError
from porosx.storage import huggingface
from tests.support.small import compiled

transformers = pytest.importorskip("transformers")
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)})


@pytest.fixture(scope="module")
def classifier(tokenizer, tmp_path_factory):
    folder, labels = tmp_path_factory.mktemp("classifier"), {0: "poor", 1: "fine"}
    config = transformers.BertConfig(vocab_size=8, initializer_range=0.5, id2label=labels, **SIZES)
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    porosx.save(
        compiled(model, tokenizer("good film", return_tensors="pt"), cache_dir=None), folder / "model.pt"
    )
    return model, folder / "model.pt"


def test_a_pipeline_takes_it(classifier, tokenizer):
    model, path = classifier
    loaded = porosx.load(io.BytesIO(porosx.load(path).save_to_buffer()))
    assert (type(loaded.config), loaded.device, loaded.dtype) == (
        type(model.config),
        model.device,
        model.dtype,
    )
    got, expected = (
        transformers.pipeline("text-classification", model=one, tokenizer=tokenizer, device="cpu")("bad film")
        for one in (loaded, model)
    )
    assert got == [{"label": expected[0]["label"], "score": pytest.approx(expected[0]["score"], rel=1e-4)}]
    assert loaded.stats.engine_calls == 1
    with zipfile.ZipFile(path) as archive:
        assert str(path.parent).encode() not in b"".join(map(archive.read, archive.namelist()))


def test_only_a_flag_that_repeats_the_config_is_no_miss(classifier, tokenizer):
    model, path = classifier
    loaded, inputs = porosx.load(path), tokenizer("bad film", return_tensors="pt")
    assert loaded(**inputs, return_dict=True, output_attentions=False).logits.shape == (1, 2)
    for flag in ({"return_dict": False}, {"output_hidden_states": True}, {"other": False}):
        with pytest.raises(ShapeMissError, match="model=model"):
            loaded(**inputs, **flag)
    longer = tokenizer("a bad bad film", return_tensors="pt")
    with pytest.warns(porosx.PorosWarning, match="differs"):
        torch.testing.assert_close(porosx.load(path, model=model)(**longer).logits, model(**longer).logits)


def test_a_new_process_gets_the_output_class(classifier):
    code = f"""
import sys, torch, porosx
ids = torch.ones(1, 4, dtype=torch.long)
result = porosx.load({str(classifier[1])!r})(input_ids=ids, token_type_ids=ids * 0, attention_mask=ids + 0)
assert type(result).__name__ == "SequenceClassifierOutput" and result[0] is result.logits
"""
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ)


def test_a_name_in_a_file_imports_nothing_else():
    names = ["this", "transformers.cli.transformers", "transformers.models.absent.modeling_absent"]
    huggingface.import_output_classes(("object", f"{name}:Output", "mapping", (), ()) for name in names)
    assert not set(names) & sys.modules.keys()


def test_sentence_transformers_takes_it(tokenizer, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    transformers.BertModel(transformers.BertConfig(vocab_size=8, **SIZES)).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    encoder, texts = (
        library.SentenceTransformer(str(tmp_path), device="cpu"),
        ["good film", "bad bad bad film"],
    )
    expected = encoder.encode(texts, convert_to_tensor=True)
    module = compiled(encoder[0].auto_model, tokenizer(texts, padding=True, return_tensors="pt"))
    encoder[0].model = loaded = porosx.load(io.BytesIO(module.save_to_buffer()))
    torch.testing.assert_close(encoder.encode(texts, convert_to_tensor=True), expected)
    assert loaded.stats.engine_calls == 1
