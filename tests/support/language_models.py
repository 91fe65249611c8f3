"""Tiny transformers models, with weights large enough for every token and position to matter."""

import os

import pytest
import torch

transformers = pytest.importorskip("transformers")

EXHAUSTIVE = os.environ.get("POROSX_ARCHITECTURES") == "all"
VOCABULARY = 64
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_PLAIN = {
    **_TOKENS,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
}
_GROUPED = _PLAIN | {"num_key_value_heads": 2, "head_dim": 8}
_BART = {
    **_TOKENS,
    **dict.fromkeys(("d_model", "encoder_ffn_dim", "decoder_ffn_dim"), 32),
    **dict.fromkeys(("encoder_layers", "decoder_layers"), 1),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 4),
    "init_std": 0.3,
    "decoder_start_token_id": 1,
    "forced_eos_token_id": None,
}
_TWO = _GROUPED | {"num_hidden_layers": 2}
_SLIDING = _TWO | {"sliding_window": 4}
_T5 = _TOKENS | {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "decoder_start_token_id": 0}
CONFIGS = {
    "llama": _TWO,
    "gpt2": _PLAIN | {"n_positions": 24},
    "gemma2": _SLIDING,
    "gemma3_text": _SLIDING | {"layer_types": ["sliding_attention", "full_attention"]},
    "qwen2": _SLIDING | {"use_sliding_window": True, "max_window_layers": 1},
    "mistral": _GROUPED | {"sliding_window": 4},
    "opt": _PLAIN | {"ffn_dim": 32, "word_embed_proj_dim": 32, "init_std": 0.3},
    "gptj": _PLAIN | {"rotary_dim": 4},
    "deepseek_v3": _PLAIN | {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8, "v_head_dim": 6},
    **dict.fromkeys(("qwen3", "gemma", "phi3", "olmo2"), _GROUPED),
    **dict.fromkeys(("phi", "gpt_neox", "gpt_bigcode", "bloom", "falcon", "mamba"), _PLAIN),
    **dict.fromkeys(("t5", "mt5"), _T5),
    **dict.fromkeys(("bart", "marian", "pegasus", "m2m_100"), _BART),
}
_WHISPER = _BART | {"num_mel_bins": 8, "max_source_positions": 12, "begin_suppress_tokens": [5, 6]}


def tiny(kind, seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind] | changes)
    head = (
        transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    )
    return head.from_config(config).eval()


def sharing_its_cache():
    """Its second layer reads the keys and values of the first."""
    if "gemma4_text" not in transformers.CONFIG_MAPPING:
        pytest.skip("needs a later transformers")
    torch.manual_seed(0)
    sizes = {"global_head_dim": 8, "vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8}
    layers = {"layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1}
    config = transformers.AutoConfig.for_model("gemma4_text", **CONFIGS["llama"] | sizes | layers)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def tiny_whisper():
    """The model, and three sounds."""
    torch.manual_seed(0)
    config = transformers.WhisperConfig(**_WHISPER | {"eos_token_id": 2})
    return transformers.WhisperForConditionalGeneration(config).eval(), torch.randn(3, 8, 24)


def prompts(batch=3, length=9):
    """The second row is padded on the left."""
    tokens = torch.randint(3, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(length))
    mask = torch.ones_like(tokens)
    mask[1:2, : length // 2] = 0
    return {"input_ids": tokens * mask, "attention_mask": mask}


def pretrained(kind, name):
    try:
        return kind.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


def cache_in(result):
    """Whatever this release of transformers calls it."""
    return next(value for value in result.values() if isinstance(value, transformers.Cache))
