"""The token loop that a GPU runs. Here a CPU is given a GPU's limits, so only the CUDA graphs are missing."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import porosx
from porosx import PorosOptions, PorosWarning
from porosx.engines.base import result_allocator
from porosx.lowering.build import GraphSegment
from porosx.process import awaited
from tests.support.language_models import EXHAUSTIVE, cache_in, prompts, tiny, transformers

NEW = 10
DETAILS = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}
CLOSE = {"rtol": 1e-3, "atol": 2e-4}
ENDS = {"eos_token_id": list(range(20, 40))}


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    from porosx.frontends.generation import limits, loop

    monkeypatch.setitem(limits.BOUNDED, "cpu", limits.Limits(4, 16, 64, 32))
    monkeypatch.setattr(loop, "_LEAST_ROWS", 8)
    monkeypatch.setattr(loop, "_LEAST_ROOM", 4)


@pytest.fixture(scope="module")
def looping():
    made = {}

    def get(kind):
        if kind not in made:
            model = tiny(kind)
            made[kind] = (
                model,
                porosx.compile(model, options=PorosOptions(cache_dir=None, verify=kind == "gpt2")),
            )
        made[kind][1].stats.reset_calls()
        return made[kind]

    return get


@pytest.fixture
def forbid_transformers_loop(monkeypatch):
    """Only `Loop` makes its sequences without `_has_unfinished_sequences`."""
    own = transformers.GenerationMixin._has_unfinished_sequences

    def checked(model, *args, **kwargs):
        assert "_porosx_loop" not in vars(model), "transformers' loop ran"
        return own(model, *args, **kwargs)

    monkeypatch.setattr(transformers.GenerationMixin, "_has_unfinished_sequences", checked)


def assert_alike(model, module, **arguments):
    """The results, the cache, and what the generator gives next."""
    results = []
    for one in (module, model):
        torch.manual_seed(1)
        results += [one.generate(**{"max_new_tokens": NEW} | DETAILS | arguments), torch.rand(3)]
    got, our_draw, expected, their_draw = results
    assert type(got) is type(expected) and list(got) == list(expected)
    assert torch.equal(got.sequences, expected.sequences) and torch.equal(our_draw, their_draw)
    torch.testing.assert_close((got.logits, got.scores), (expected.logits, expected.scores), **CLOSE)
    ours, theirs = (getattr(one, "self_attention_cache", one) for one in map(cache_in, (got, expected)))
    assert ours.get_seq_length() == theirs.get_seq_length()
    for one, other in zip(ours.layers, theirs.layers, strict=True):  # Rows of padding are arbitrary.
        assert one.keys.shape == other.keys.shape
        torch.testing.assert_close((one.keys[0], one.values[0]), (other.keys[0], other.values[0]), **CLOSE)
    return got


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_new_tokens": 1},
        ENDS,
        ENDS
        | {"min_new_tokens": 5, "suppress_tokens": [3, 41], "begin_suppress_tokens": list(range(42, 60))},
        {"forced_eos_token_id": 7, "forced_bos_token_id": 8, "repetition_penalty": 1.7},
        ENDS | {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.01},
        {"do_sample": True, "temperature": 1.9, "renormalize_logits": True},
        ENDS | {"no_repeat_ngram_size": 2, "logits_processor": [lambda tokens, scores: scores.roll(1, -1)]},
        {"stopping_criteria": [lambda tokens, scores: tokens[:, -1] % 3 == 0], "eos_token_id": 5},
    ],
    ids=lambda settings: "-".join(settings) or "greedy",
)
@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "t5"])
def test_settings(looping, kind, settings, forbid_transformers_loop):
    model, module = looping(kind)
    for call in (prompts(), prompts(1, 2)):
        module.stats.reset_calls()
        steps = len(assert_alike(model, module, **call, **settings).logits) + 2 * (kind == "t5")
        surplus = "eos_token_id" in settings and not {"logits_processor", "stopping_criteria"} & set(settings)
        assert steps <= module.stats.engine_calls <= steps + surplus and not module.stats.misses


def test_cross_attention_is_written_into_the_slot_and_copied_out_only_if_kept(looping, monkeypatch):
    from porosx.frontends.generation import building, programs

    run, first_step, written, read = programs.Programs._run, programs.Programs.first_step, [], []

    def as_on_triton(self, name, *args):
        results, allocate = run(self, name, *args), result_allocator.get()
        assert (allocate is not None) == (name == building.CROSS)
        if allocate:
            results = [[allocate(one.shape, one.dtype).copy_(one) for one in some] for some in results]
            written[:] = (one.data_ptr() for some in results for one in some)
        return results

    def reading(self, slot, arguments, logits):
        read[:] = (one.data_ptr() for name in ("keys", "values") for one in arguments[-1][name])
        return first_step(self, slot, arguments, logits)

    model, module = looping("t5")
    monkeypatch.setattr(programs.Programs, "_run", as_on_triton)
    monkeypatch.setattr(programs.Programs, "first_step", reading)
    kept = cache_in(assert_alike(model, module, **prompts())).cross_attention_cache.layers[0]
    assert written and read == written and kept.keys.data_ptr() not in written
    before = kept.keys.clone()
    for call in (prompts(2, 5), prompts(4, 12), prompts()):
        assert torch.equal(*(one.generate(**call, max_new_tokens=NEW) for one in (module, model)))
    assert torch.equal(kept.keys, before)


def test_parts_are_compiled_while_the_last_one_waits(monkeypatch, forbid_transformers_loop):
    events, build = [], GraphSegment.build

    def waiting(*args):
        events.append("start")
        awaited(lambda: None)
        events.append("end")
        return build(*args)

    monkeypatch.setattr(GraphSegment, "build", waiting)
    model = tiny("t5")
    module = porosx.compile(model, options=PorosOptions(cache_dir=None))
    assert events == ["start"] * 4 + ["end"] * 4 and module.report.check.verdict == "verified"
    assert_alike(model, module, **prompts())


def test_the_decode_step_is_verified_and_reported(looping):
    report = looping("gpt2")[1].report
    assert [segment.region for segment in report.segments] == ["step", "decode step"]
    assert (report.coverage, report.check.verdict) == (1, "verified")


@pytest.mark.parametrize("batch", [1, 3])
def test_it_may_end_at_any_token_while_the_cache_grows(looping, batch, forbid_transformers_loop):
    model, module = looping("gemma2")
    call = prompts(batch, 3) | {"max_new_tokens": 24}
    tokens = assert_alike(model, module, **call).sequences
    for length in range(1, 15):
        ends = {"eos_token_id": list(range(2, 64)), "min_new_tokens": length, "suppress_tokens": [1]}
        assert len(assert_alike(model, module, **call, **ends).logits) <= length + 2
    assert torch.equal(module.generate(**call, cache_implementation="static"), tokens)


def test_a_streamer_gets_the_same_tokens_and_none_past_the_end(looping, forbid_transformers_loop):
    class Streamer(list):
        def put(self, tokens):
            self.append(tokens)

        def end(self):
            self.append(torch.tensor(-1))

    ours, theirs = Streamer(), Streamer()
    for one, streamer in zip(looping("gemma2"), (theirs, ours), strict=True):
        one.generate(**prompts(), **ENDS, max_new_tokens=20, streamer=streamer)
    torch.testing.assert_close(list(ours), list(theirs))


@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
def test_a_returned_cache_outlives_later_calls_and_goes_on(looping, kind, forbid_transformers_loop):
    model, module = looping(kind)
    first = assert_alike(model, module, **prompts(1, 4), max_new_tokens=5)
    module.generate(**prompts(), max_new_tokens=NEW)
    tokens = torch.cat([first.sequences, torch.tensor([[7, 8, 9]])], 1)
    call = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "max_new_tokens": NEW}
    whole, cache = model.generate(**call), cache_in(first)
    assert torch.equal(model.generate(**call, past_key_values=copy.deepcopy(cache)), whole)
    assert torch.equal(module.generate(**call, past_key_values=cache), whole)
    assert cache.get_seq_length() == whole.shape[1] - 1 and not module.stats.misses


def test_another_calls_nan_does_not_stay_in_the_buffers(looping):
    model, module = looping("gpt2")
    result = module.generate(**prompts(1, 8), max_new_tokens=2, **DETAILS)
    cache_in(result).layers[0].values.fill_(torch.nan)
    call = {"input_ids": result.sequences, "past_key_values": cache_in(result), "max_new_tokens": 4}
    with pytest.raises(RuntimeError, match="probability tensor contains"):
        module.generate(**call, attention_mask=torch.ones_like(result.sequences), do_sample=True)
    assert_alike(model, module, **prompts(1, 2))


def test_no_step_past_the_end_asks_for_a_position_that_the_model_lacks(looping):
    ends = {"eos_token_id": list(range(1, 64)), "min_new_tokens": 4, "max_new_tokens": 30}
    assert assert_alike(*looping("gpt2"), **prompts(1, 20), **ends).sequences.shape == (1, 25)


def test_what_the_loop_does_not_take_runs_in_transformers_loop(looping):
    model, module = looping("gpt2")
    call = prompts() | {"max_new_tokens": NEW}
    static = call | {"cache_implementation": "static", "return_dict_in_generate": True}
    assert torch.equal(module.generate(**static).sequences, model.generate(**call))
    with pytest.warns(PorosWarning, match="the cache is copied"):
        assert torch.equal(
            *(one.generate(**prompts(2), max_new_tokens=NEW, num_beams=2) for one in (module, model))
        )
    assert (module.stats.engine_calls, module.stats.misses) == (2 * NEW, 0)


def test_the_loop_takes_over_from_a_prefill_in_pytorch(looping, forbid_transformers_loop):
    model, module = looping("gemma2")
    with pytest.warns(PorosWarning, match="inputs_embeds"):
        assert_alike(model, module, inputs_embeds=torch.randn(2, 19, 32), repetition_penalty=2.0)
    assert (module.stats.engine_calls, module.stats.misses) == (NEW - 1, 1)


def test_a_model_that_prepares_later_steps_otherwise_keeps_transformers_loop(looping, monkeypatch):
    def prepare(self, input_ids, inputs_embeds=None, **kwargs):
        given = transformers.GenerationMixin.prepare_inputs_for_generation(self, input_ids, **kwargs)
        return given | {"position_ids": given["position_ids"].clamp(max=12)}

    model, module = looping("gpt2")
    monkeypatch.setattr(type(model), "prepare_inputs_for_generation", prepare)
    assert_alike(model, module, **prompts())
    assert (module.stats.engine_calls, module.stats.misses) == (NEW, 0)


@pytest.mark.skipif(not EXHAUSTIVE, reason="compiles five steps; set POROSX_ARCHITECTURES=all")
def test_a_call_past_the_limits_compiles_once_more(forbid_transformers_loop):
    model = tiny("mistral", max_position_embeddings=128)
    module = porosx.compile(model, options=PorosOptions(verify=False))
    for _ in range(2):
        assert_alike(model, module, **prompts(2, 60))
        assert_alike(model, module, **prompts(18, 5))
    programs = module._compiled.generation
    assert (len(programs["step"]), len(programs["decode step"]), module.stats.misses) == (3, 2, 0)


def test_threads_generate_at_once(looping, forbid_transformers_loop):
    model, module = looping("t5")
    calls = [prompts(1 + index % 3, 4 + index) | {"max_new_tokens": 12} for index in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda call: module.generate(**call), calls))
    assert all(torch.equal(got, model.generate(**call)) for got, call in zip(results, calls, strict=True))


def test_a_loaded_module_loops_and_takes_new_weights(looping, forbid_transformers_loop):
    model, module = looping("gpt2")
    loaded = porosx.load(io.BytesIO(module.save_to_buffer()), PorosOptions(verify=False))
    assert_alike(model, loaded, **prompts())
    other = tiny("gpt2", seed=1)
    loaded.load_state_dict(other.state_dict())
    assert_alike(other, loaded, **prompts())
    assert not loaded.stats.misses
