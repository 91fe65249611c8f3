"""The file of timings. TensorRT-RTX has the same interface, but never adds a timing."""

from porosx.engines.tensorrt import library
from porosx.engines.tensorrt.timing_cache import timing_cache
from tests.engines.tensorrt.tools import needs_tensorrt

pytestmark = needs_tensorrt


def timings(folder, version="1 on a GPU"):
    builder = library.load().Builder(library.logger())
    config = builder.create_builder_config()
    with timing_cache(config, folder, version):
        return bytes(config.get_timing_cache().serialize())


def test_timings_are_kept_for_each_version_and_a_damaged_file_is_replaced(tmp_path):
    first = timings(tmp_path)
    (path,) = (tmp_path / "timings").iterdir()
    whole, inode = path.read_bytes(), path.stat().st_ino
    assert first and whole.endswith(first)
    assert timings(tmp_path) == first and path.stat().st_ino == inode
    path.write_bytes(whole[:-3])
    assert timings(tmp_path) == first and path.read_bytes() == whole
    timings(tmp_path, "2 on a GPU")
    assert len(list(path.parent.iterdir())) == 2


def test_a_folder_that_cannot_be_written_does_not_fail_the_build(tmp_path):
    (tmp_path / "timings").write_text("a file")
    assert timings(tmp_path) and (tmp_path / "timings").read_text() == "a file"
