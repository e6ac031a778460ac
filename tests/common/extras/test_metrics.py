"""A metrics.csv that another program has saved again."""

import re
import shutil
from pathlib import Path

from algos import dqn, ppo
from common.errors import UserError
from tools.results.records import find_records

import pytest
from helpers import RELEASE
from run_helpers import contents


def table():
    return {name: rows.tolist() for name, rows in find_records([Path("run")])[0].metrics.items()}


def each_line(change):
    return lambda text: "".join(f"{change(line)}\n" for line in text.splitlines())


RESAVED = {
    "crlf and a bom": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no last newline": str.rstrip,
    "sorted by name": lambda text: "\n".join(
        [text.split()[0], *sorted(text.split()[1:], key=lambda line: line.split(",")[2])]
    ),
    "reversed": lambda text: "\n".join([text.split()[0], *text.split()[:0:-1]]),
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "steps with a point": lambda text: re.sub(r"(?m)^(\d+),", r"\1.0,", text),
    "tabs": lambda text: text.replace(",", "\t"),
    "quotes": each_line(lambda line: '"' + line.replace(",", '","') + '"'),
    "a first column": each_line(lambda line: f"mine,{line}"),
    "empty rows": lambda text: text + ",,,\n\n",
}


@pytest.mark.parametrize("way", RESAVED)
def test_a_metrics_file_saved_again_plots_and_resumes_with_every_row(way):
    shutil.copytree(RELEASE / "ppo-images", "run")
    clean, path = table(), Path("run/metrics.csv")
    path.write_bytes(RESAVED[way](path.read_text()).encode())
    assert table() == clean and len(clean["charts/episodic_return"]) == 24
    ppo.train(ppo.Args(resume="run", total_timesteps=132, trust=True))
    assert all(table()[name][: len(rows)] == rows for name, rows in clean.items())
    assert way != "a first column" or path.read_text().count("mine") == 1 + sum(
        map(len, clean.values())
    )


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda text: text.encode("utf-16"), "not UTF-8"),
        (lambda text: f"My results\n{text}".encode(), "first row .* must name the columns"),
        (lambda text: text.replace("\n128,", '\n"1,280",', 1).encode(), r"line \d+ .*1,280"),
        (lambda text: f"{text}Total,,,7\n".encode(), r"line \d+ .*Total"),
    ],
)
def test_a_metrics_file_that_cannot_be_read_is_refused_before_anything_is_written(change, cause):
    shutil.copytree(RELEASE / "dqn-vectors", "run")
    Path("run/metrics.csv").write_bytes(change(Path("run/metrics.csv").read_text()))
    before = contents()
    with pytest.raises(UserError, match=cause):
        dqn.train(dqn.Args(resume="run", total_timesteps=160))
    assert contents() == before
