"""On a GPU the tokens come from the Triton engine, in CUDA graphs."""

import io
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import porosx
from porosx import PorosOptions, PorosWarning, ir
from porosx.engines.triton.executor import TritonExecutable
from porosx.frontends.backend import backend, variants
from porosx.frontends.generation.slots import GpuSlot
from porosx.runtime.stats import Stats
from tests.support.language_models import (
    cache_in,
    prompts,
    sharing_its_cache,
    tiny,
    tiny_whisper,
    transformers,
)

pytestmark = pytest.mark.gpu
NEW = 12
DETAILS = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}
SAMPLING = {"do_sample": True, "temperature": 0.8, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.3}
WIDE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "initializer_range": 0.1}


def on_gpu(call):
    return {name: tensor.cuda() for name, tensor in call.items()}


def assert_alike(model, module, bound=0.02, **call):
    """TF32 may break a near tie either way, so eager is made to choose the compiled module's tokens."""
    call = {"max_new_tokens": NEW} | DETAILS | call
    got = module.generate(**call)

    def forcing(tokens, scores):
        return torch.full_like(scores, -torch.inf).scatter_(1, got.sequences[:, [tokens.shape[1]]], 0)

    expected = model.generate(**call, logits_processor=[forcing])
    assert type(got) is type(expected) and torch.equal(got.sequences, expected.sequences)
    ours, theirs = torch.stack(got.logits), torch.stack(expected.logits)
    assert (ours - theirs).norm() < bound * theirs.norm()
    assert cache_in(got).get_seq_length() == cache_in(expected).get_seq_length()
    return got


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma3_text", "t5", "whisper"])
def test_every_token_replays_from_graphs_that_are_recorded_once(kind):
    if kind == "whisper":
        model, sounds = tiny_whisper()
        calls = [{"input_features": sounds[:n].cuda(), "min_new_tokens": NEW} for n in (3, 1)]
    else:
        model = tiny(kind, **WIDE if kind in ("llama", "gemma3_text") else {})
        calls = [on_gpu(prompts()), on_gpu(prompts(1, 4))]
    module = porosx.compile(model.cuda())
    assert {segment.engine for segment in module.report.segments} == {"triton"}
    assert module.report.check.verdict == "verified"
    for call in calls:
        got = assert_alike(model, module, **call)
        assert torch.equal(got.sequences[:, -NEW:], torch.stack(got.scores, 1).argmax(2))
    captures, stats = module.stats.graph_captures, module.stats
    stats.reset_calls()
    for call in calls:
        assert_alike(model, module, **call)
    assert stats.engine_calls == len(calls) * (NEW + 2 * model.config.is_encoder_decoder)
    assert (stats.graph_replays, stats.graph_captures) == (len(calls) * (2 * NEW - 1), captures)
    assert not stats.misses and not stats.capture_failures and module._compiled.offloaded


def test_a_call_allocates_no_keys_and_values_for_cross_attention():
    model, call = (
        tiny("t5", num_layers=4, num_decoder_layers=4).cuda(),
        on_gpu(prompts(4, 512)) | {"max_new_tokens": NEW},
    )
    module = porosx.compile(model, options=PorosOptions(verify=False))
    result = module.generate(**call, return_dict_in_generate=True)
    size = sum(2 * layer.keys.nbytes for layer in cache_in(result).cross_attention_cache.layers)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert torch.equal(module.generate(**call), result.sequences)
    assert torch.cuda.max_memory_allocated() - before < size


def test_the_encoder_and_cross_attention_share_their_activation_memory(monkeypatch):
    model, arenas, start = tiny("t5").cuda(), [], TritonExecutable._dynamic_session

    def noting(self, sizes, arena, donated):
        arenas.append(arena)
        return start(self, sizes, arena, donated)

    module = porosx.compile(model)
    monkeypatch.setattr(TritonExecutable, "_dynamic_session", noting)
    with torch.inference_mode():
        assert_alike(model, module, **on_gpu(prompts(4, 64)))
    assert arenas[0].data_ptr() == arenas[1].data_ptr()
    for length in (300, 9, 64):
        assert_alike(model, module, **on_gpu(prompts(4, length)))


def test_layers_may_share_the_keys_and_values_of_earlier_ones():
    model = sharing_its_cache().cuda()
    module = porosx.compile(model)
    assert_alike(model, module, **on_gpu(prompts()))
    assert module.stats.engine_calls == NEW and not module.stats.misses


def test_sampling_growth_threads_saving_and_misses():
    model, call = tiny("llama", **WIDE).cuda(), on_gpu(prompts())
    module = porosx.compile(model, options=PorosOptions(verify=False))

    def sampled(**more):
        torch.manual_seed(1)
        tokens = module.generate(**call, **SAMPLING, **more, eos_token_id=[*range(20, 40)], max_new_tokens=40)
        return tokens, torch.rand(3, device="cuda")

    # `prefill_chunk_size` leaves the call to transformers' loop, over the same engines.
    torch.testing.assert_close([sampled(), sampled()], [sampled(prefill_chunk_size=64)] * 2, rtol=0, atol=0)
    assert_alike(model, module, **on_gpu(prompts(2, 600)), max_new_tokens=700)
    expected = module.generate(**call, max_new_tokens=NEW)

    def on_a_stream(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            return module.generate(**call, max_new_tokens=NEW).cpu()

    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(got, expected.cpu()) for got in pool.map(on_a_stream, range(12)))
    loaded = porosx.load(io.BytesIO(module.save_to_buffer()))
    assert torch.equal(loaded.generate(**call, max_new_tokens=NEW), expected)
    assert loaded.stats.engine_calls == NEW and loaded._compiled.offloaded
    assert not module.stats.misses and not module.stats.capture_failures
    for one in (module, loaded):
        with pytest.warns(PorosWarning, match="output_hidden_states"):
            assert_alike(model, one, **call, output_hidden_states=True)


def test_new_memory_does_not_meet_a_fetch_that_is_under_way():
    slot = GpuSlot(torch.device("cuda", torch.cuda.current_device()), Stats(), True)
    column = torch.arange(6, device="cuda").view(3, 2)[:, 0]  # It is fetched through a dense copy.
    slot.fetch(column)()
    with torch.cuda.stream(slot._workspace.stream):
        torch.cuda._sleep(100_000_000)
    fetched = slot.fetch(column)
    mask = slot.tensor("mask", (3,), torch.long).fill_(7)
    assert fetched().tolist() == [0, 2, 4] and mask.tolist() == [7, 7, 7]


def test_an_index_outside_a_table_raises_and_leaves_the_gpu_usable():
    model = tiny("gpt2").cuda()
    module = porosx.compile(model, options=PorosOptions(verify=False))
    for tokens, count, cause in (
        ([5, 64], 1, "token 64"),
        ([-1, 5], 3, "token -1"),
        ([5, 6], 24, "24 positions"),
    ):
        with pytest.raises(IndexError, match=cause):
            module.generate(torch.tensor([tokens]).cuda(), max_new_tokens=count)
    assert_alike(model, module, input_ids=torch.tensor([[5, 6]]).cuda(), max_new_tokens=23)


def test_tensorrt_alone_leaves_generation_to_pytorch():
    model, call = tiny("gpt2"), prompts() | {"max_new_tokens": NEW}
    with pytest.warns(PorosWarning, match="not accelerated.*tensorrt engine keeps no key-value cache"):
        module = porosx.compile(model, options=PorosOptions(device="GPU", engine="tensorrt"))
        assert torch.equal(module.generate(**call), model.generate(**call))


def test_in_bfloat16_the_gpu_and_a_file_hold_the_weights_once(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "head_dim": 64, "initializer_range": 0.02}
    model, call = tiny("llama", **sizes).cuda().bfloat16(), on_gpu(prompts())
    weights = sum(one.nbytes for one in model.parameters())
    module = porosx.compile(model)
    assert module.report.check.verdict == "verified"
    expected = assert_alike(model, module, 0.03, **call).sequences
    graphs = (some[0].parts[0].graph for some in module._compiled.generation.values())
    hosted = [*module._model().parameters(), *(one for graph in graphs for one in ir.constants(graph))]
    assert all(one.is_cpu for one in hosted)
    assert sum({one.data_ptr(): one.nbytes for one in hosted}.values()) < 1.1 * weights
    module.save(tmp_path / "model.pt")
    assert (tmp_path / "model.pt").stat().st_size < 1.1 * weights
    others = [porosx.load(tmp_path / "model.pt"), porosx.compile(model)]
    assert all(torch.equal(one.generate(**call, max_new_tokens=NEW), expected) for one in others)
    assert all(segment.cached for segment in others[1].report.segments)
    programs = (some[0] for one in (module, *others) for some in one._compiled.generation.values())
    held = {
        one.data_ptr(): one.nbytes for each in programs for one in each.parts[0].executable.plan.constants
    }
    assert sum(held.values()) < 1.1 * weights and not any(one.stats.misses for one in others)
    other = tiny("llama", seed=1, **sizes).cuda().bfloat16()
    module.load_state_dict(other.state_dict())
    assert_alike(other, module, 0.03, **call)
    assert torch.equal(others[0].generate(**call, max_new_tokens=NEW), expected)


def test_both_steps_share_one_copy_of_8_bit_weights():
    model = tiny("llama", hidden_size=256, intermediate_size=512, head_dim=64, initializer_range=0.02).cuda()
    module = porosx.compile(model.bfloat16(), options=PorosOptions(quantize="int8_weights"))
    assert {layer.format for layer in module.report.quantization} == {"int8_weights"}
    assert_alike(model, module, **on_gpu(prompts()), bound=0.05)
    plans = (one.parts[0].executable.plan for (one,) in module._compiled.generation.values())
    prefill, decode = ({one.data_ptr() for one in plan.constants if one.nbytes >= 2**16} for plan in plans)
    assert prefill == decode and len(decode) == 10 and not module.stats.misses


def test_transformers_compiled_loop_takes_the_backend_in_constant_memory(monkeypatch):
    torch._dynamo.reset()
    model, used = tiny("llama", **WIDE).cuda(), []
    config = transformers.CompileConfig(backend=backend, mode=None)
    built, compile_model = [], variants.compile_model
    monkeypatch.setattr(
        variants, "compile_model", lambda *given: built.append(compile_model(*given)) or built[-1]
    )

    def watching(tokens, scores):
        used.append(torch.cuda.memory_allocated())
        return scores

    def generate(**call):
        static = {"cache_implementation": "static", "compile_config": config}
        return model.generate(**call | static | {"output_scores": False}, logits_processor=[watching])

    for _ in range(2):
        assert_alike(model, SimpleNamespace(generate=generate), **on_gpu(prompts(1)), max_new_tokens=40)
    assert used[-1] - used[-30] <= 30 * 1024  # Each token's logits are kept.
    assert [(one.report.engine, one.stats.engine_calls) for one in built] == [("triton", 2 * 39)]


def test_quantised_steps_meet_a_metric_take_new_weights_and_load_with_their_model():
    old, new = (tiny("llama", seed, **WIDE).cuda() for seed in range(2))
    for model in (old, new):
        model.model.layers[0].mlp.act_fn = torch.nn.GELU().eval()
    call = on_gpu(prompts(1))

    def metric(module):
        return float(module(**call).logits.logsumexp(-1).mean())

    options = PorosOptions(quantize="int8_weights", tolerance=0.15, metric=metric, max_metric_drop=0.1)
    module = porosx.compile(old, options=options)
    module.load_state_dict(new.state_dict())
    assert module.report.precision == "int8_weights" and module._compiled.offloaded
    with pytest.warns(PorosWarning, match="as model="):
        data = module.save_to_buffer()
    for one in (module, porosx.load(io.BytesIO(data), model=new)):
        assert_alike(new, one, 0.15, **call)
        assert not one.stats.misses
