"""What the scripts share is identical to the letter, so that a diff shows only the new idea."""

import ast
import itertools
import re

import pytest
from helpers import ALL, POLICY, ROOT, VALUE

EVERYWHERE = {"Args", "Agent"}
LESSONS = {  # the definitions that may differ within each family
    VALUE: {"compute_targets", "compute_loss", "report", "quantile_loss", "make_optimizers"},
    POLICY: {"policy_loss", "compute_loss", "Rollout", "collect", "update", "train"},
    ("dqn", "ddpg"): {"make_optimizers", "explore", "update", "train"},
    ("dqn", "a2c"): {"compute_loss", "make_optimizers", "update", "train"},
}


def definitions(algo):
    text = (ROOT / "algos" / f"{algo}.py").read_text()
    lines, found = text.splitlines(), {}
    for node in ast.parse(text).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            first = min(part.lineno for part in [node, *node.decorator_list])
            found[node.name] = lines[first - 1 : node.end_lineno]
    return found


@pytest.mark.parametrize("family", LESSONS)
def test_definitions_of_the_same_name_are_identical(family):
    for first, second in itertools.combinations(map(definitions, family), 2):
        for name in (first.keys() & second.keys()) - LESSONS[family] - EVERYWHERE:
            assert first[name] == second[name], name


@pytest.mark.parametrize(
    "name, sharers",
    [("quantile_loss", ("qr_dqn", "iqn")), ("make_optimizers", set(VALUE) - {"fqf"})]
    + [("compute_loss", ("dqn", "mdqn")), ("report", set(VALUE) - {"c51", "fqf"})],
)
def test_a_lesson_differs_only_where_it_is_taught(name, sharers):
    assert len({tuple(definitions(algo)[name]) for algo in sharers}) == 1


def test_imports_point_one_way():
    for folder, banned in [("common", "algos|tools"), ("algos", "algos|tools")]:
        for path in (ROOT / folder).glob("*.py"):
            assert not re.search(rf"^\s*(from|import) ({banned})\b", path.read_text(), re.M), path
    assert {path.stem for path in (ROOT / "algos").glob("*.py")} == set(ALL)
