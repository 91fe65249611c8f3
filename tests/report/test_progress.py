import io
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from porosx.report.progress import Progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def on_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", Terminal())
    return sys.stderr


def work(text, debug=False):
    with Progress(debug) as progress:
        progress.stage(text)


def test_silent_without_a_terminal(capfd, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    work("capturing")
    assert capfd.readouterr() == ("", "")


def test_debug_prints_each_stage(capsys):
    work("capturing", debug=True)
    assert "capturing" in capsys.readouterr().err


def test_a_terminal_shows_the_stage_as_written_and_is_wiped(monkeypatch):
    terminal = on_terminal(monkeypatch)
    work("building [/x] {0}")
    assert "building [/x] {0}" in terminal.getvalue()
    assert terminal.getvalue().endswith("\x1b[2K")
    assert sys.stderr is terminal


def test_one_display_at_a_time_and_the_next_works_after_an_error(monkeypatch):
    terminal = on_terminal(monkeypatch)
    with pytest.raises(KeyboardInterrupt), Progress(False):
        work("nested")
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, ["beside"] * 8))
        raise KeyboardInterrupt
    work("later")
    assert "nested" not in terminal.getvalue() and "beside" not in terminal.getvalue()
    assert "later" in terminal.getvalue()
