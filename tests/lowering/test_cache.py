import multiprocessing
import os
import time

import pytest
import torch

import porosx
from porosx.ir import packing
from porosx.lowering.cache import EngineCache, Entry
from porosx.report.records import Check
from porosx.utils import atomic
from tests.support.small import assert_near, compiled, convnet, image

KEY = "0" * 32


def was_cached(model, x, **options):
    module = compiled(model, x, **options)
    (segment,) = module.report.segments
    assert_near(module(x), model(x), 2e-2)
    return segment.cached


def test_what_the_key_depends_on(device):
    model, x = convnet(device), image(device)
    assert [was_cached(model, x), was_cached(model, image(device))] == [False, True]
    assert not was_cached(model, x, cache_dir=None)
    assert not was_cached(model, image(device, batch=2))
    assert not was_cached(model, x, use_fp16=True)
    weight = model[3].weight.view(-1)
    weight[301] = torch.nextafter(weight[301], weight[301] + 1)
    assert not was_cached(model, x)


def test_an_entry_that_was_not_verified_is_verified_on_use():
    model, x = convnet(), image()
    assert compiled(model, x, verify=False).report.error is None
    for _ in range(2):
        report = compiled(model, x).report
        assert (
            report.segments[0].cached
            and report.segments[0].check.verdict == report.check.verdict == "verified"
        )


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b[:-1] + bytes([b[-1] ^ 1]), lambda b: b""]
)
def test_a_damaged_entry_is_rebuilt(damage, tmp_path):
    model, x = convnet(), image()
    was_cached(model, x, cache_dir=tmp_path)
    for path in tmp_path.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    assert [was_cached(model, x, cache_dir=tmp_path) for _ in range(2)] == [False, True]


def test_a_folder_that_cannot_be_written_costs_one_warning(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(porosx.PorosWarning, match="cannot be written") as caught:
        assert not was_cached(convnet(), image(), cache_dir=tmp_path / "file" / "cache")
    assert len([one for one in caught if one.category is porosx.PorosWarning]) == 1


def test_the_entry_used_longest_ago_goes_first_and_other_files_stay(tmp_path, monkeypatch):
    monkeypatch.setenv("POROSX_CACHE_BYTES", "2500")
    (tmp_path / "mine.engine").write_bytes(bytes(5000))
    cache, keys = EngineCache(tmp_path), [digit * 32 for digit in "abc"]
    for age, key in enumerate(keys[:2]):
        cache.put(key, Entry(bytes(1000), None, Check()))
        os.utime(tmp_path / f"{key}.engine", (age, age))
    cache.get(keys[0])
    cache.put(keys[2], Entry(bytes(1000), None, Check()))
    assert [cache.get(key) is not None for key in keys] == [True, False, True]
    assert (tmp_path / "mine.engine").exists()


def write_for_ever(folder, byte):
    while True:
        EngineCache(folder).put(KEY, Entry(bytes([byte]) * (4 << 20), None, Check()))


def test_writers_side_by_side_and_killed_leave_a_whole_entry(tmp_path):
    cache = EngineCache(tmp_path)
    cache.put(KEY, Entry(bytes(4 << 20), None, Check()))
    context = multiprocessing.get_context("fork")
    while not list(tmp_path.glob(f".*{atomic.PARTIAL}")):  # Until a kill has landed inside a write.
        writers = [context.Process(target=write_for_ever, args=(tmp_path, byte)) for byte in (1, 2)]
        for writer in writers:
            writer.start()
        for _ in range(10):
            time.sleep(0.02)
            assert len(set(cache.get(KEY).plan[::1000])) == 1
        for writer in writers:
            writer.kill()
            writer.join()
    assert len(cache.get(KEY).plan) == 4 << 20
    for path in tmp_path.glob(f".*{atomic.PARTIAL}"):
        os.utime(path, (0, 0))
    cache.put(KEY, Entry(b"plan", None, Check()))
    assert [path.name for path in tmp_path.iterdir()] == [f"{KEY}.engine"]


class Shifted(torch.nn.Module):
    def __init__(self, shift=1.0, size=4):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.shift = torch.nn.ModuleList([torch.nn.Linear(size, size)]), shift
        self.eval()

    def forward(self, x):
        return {"y": self.layers[0](x).sin() + self.shift}


class Scaled(Shifted):
    def forward(self, x):
        return {"y": self.layers[0](x).sin() * self.shift}


def test_a_script_module_is_cached_whole(device, monkeypatch, tmp_path):
    captured, captures = [], porosx.frontends.job.captures
    monkeypatch.setattr(porosx.frontends.job, "captures", lambda *args: captured.append(1) or captures(*args))

    def skips_capture(model, scale=1, **options):
        model, x = torch.jit.script(model.to(device)), torch.full((2, 4), 1.5 * scale, device=device)
        captured.clear()
        module = compiled(model, [x], **options)
        assert_near(module(x)["y"], model(x)["y"].detach(), 5e-3 * scale)
        assert module.stats.engine_calls and module.report.error is not None
        porosx.save(module, tmp_path / "model.pt")
        assert torch.equal(porosx.load(tmp_path / "model.pt")(x)["y"], module(x)["y"])
        return not captured

    assert [skips_capture(Shifted()), skips_capture(Shifted())] == [False, True]
    retrained = Shifted()
    retrained.layers[0].bias.data[2] += 1
    assert not any(map(skips_capture, (Shifted(2.0), Scaled(), retrained)))
    assert not skips_capture(Shifted(), unsupport_op_list=["aten::sin"])
    assert [skips_capture(Shifted(), scale, use_fp16=True) for scale in (1, 1, 64)] == [False, True, False]


@pytest.mark.parametrize("lost", range(3))
def test_a_script_module_is_compiled_again_whichever_entry_is_lost(lost, tmp_path):
    model, x = torch.jit.script(convnet()), image()
    was_cached(model, x, cache_dir=tmp_path)
    sorted(tmp_path.iterdir())[lost].unlink()
    was_cached(model, x, cache_dir=tmp_path)
    assert was_cached(model, x, cache_dir=tmp_path)


@pytest.mark.filterwarnings("ignore:.*[sS]parse")
def test_packed_tensors_come_back_as_they_were():
    table = torch.arange(24.0).view(4, 6)
    tensors = [table, table.t(), table[1:], table[:1, :1], table[:0], table[0, 1], table.to_sparse()]
    tensors += [table.bfloat16(), table > 3, torch.complex(table, table), torch.complex(table, table).conj()]
    data, found = packing.unpack(b"".join(packing.pack({"text": "a\nb"}, tensors)))
    assert data == {"text": "a\nb"}
    for ours, theirs in zip(found, tensors, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_stride=not theirs.is_sparse)
