"""What `make figures` writes into the manual is a command's whole standard output."""

import re
import sys

import pytest

from benchmarks.figures import BEGIN, END, commands
from tests.windows import wine


@pytest.mark.parametrize(("page", "command"), commands(), ids=lambda value: getattr(value, "name", None))
def test_a_written_part_holds_only_tables_and_sentences(page, command):
    written = page.read_text("utf-8").partition(BEGIN.format(command))[2].partition(END)[0]
    lines = [line for line in written.splitlines() if line]
    assert lines
    assert [line for line in lines if not re.fullmatch(r"\|.*\||.*[^.][.:]", line)] == []


def test_setting_up_wine_stays_out_of_the_table(capfd):
    wine._call(sys.executable, "-c", "print('Unpacking')")
    printed = capfd.readouterr()
    assert (printed.out, printed.err.strip()) == ("", "Unpacking")
