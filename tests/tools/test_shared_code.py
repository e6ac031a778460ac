"""The layout: scripts in their order and in step with each other, and layers that point one way."""

import ast
import re
import shutil
from pathlib import Path

from common.errors import RunError, UserError
from tools import sync

import pytest
from helpers import ALL, LESSONS, ROOT

SOURCE = sorted(
    path for top in ("algos", "common", "tools") for path in ROOT.glob(f"{top}/**/*.py")
)
LAYERS = [  # each may import from those before it
    *("text", "errors", "limits", "randomness", "video", "spaces", "device", "distributed"),
    *(
        "compiling",
        "envs",
        "replay",
        "flags",
        "checkpoints",
        "metrics",
        "trust",
        "command_line",
        "run",
    ),
]


def test_shared_definitions_are_identical():
    sync.main(["--check"])


@pytest.fixture
def copies(monkeypatch):
    shutil.copytree(ROOT / "algos", "algos")
    monkeypatch.setattr(sync, "script_path", lambda name: Path(f"algos/{name}.py"))


def edit(algo, old, new):
    text = (path := Path(f"algos/{algo}.py")).read_text()
    assert text.count(old) == 1
    path.write_text(text.replace(old, new))


def having(text):
    return {path.stem for path in Path("algos").glob("*.py") if text in path.read_text()}


@pytest.mark.parametrize(
    "source, old, reached, spared",
    [
        ("c51", "old.lerp_(new, tau)", {"dqn", "fqf", "ddpg"}, {"ppo"}),
        ("dqn", "at step 0", {"iqn", "mdqn"}, {"ddpg"}),  # a flag
        ("dqn", "self.q_values(obs).argmax(1)", {"qr_dqn"}, {"iqn", "fqf"}),  # a method
        ("iqn", "# Huber / κ", {"qr_dqn"}, {"fqf"}),  # whose lesson it is
        ("ppo", "optimizer.defaults", {"a2c", "dqn"}, set()),
    ],
)
def test_a_change_reaches_the_scripts_that_share_it(copies, source, old, reached, spared):
    edit(source, old, f"{old}#CHANGED" if "." not in old[-9:] else f"CHANGED.{old}")
    with pytest.raises(RunError, match="1 shared definition"):
        sync.main(["--check"])
    sync.main([source])
    sync.main(["--check"])
    assert reached <= having("CHANGED") and not spared & having("CHANGED")
    for path in Path("algos").glob("*.py"):
        assert re.sub(r"#CHANGED|CHANGED\.", "", path.read_text()) == (ROOT / path).read_text()


def test_an_edit_in_another_script_is_not_overwritten_unasked(copies):
    edit("dqn", "old.lerp_(new, tau)", "old.lerp_(new, tau)  # ONE")
    edit("c51", "old.lerp_(new, tau)", "old.lerp_(new, tau)  # OTHER")
    for source in ("dqn", "fqf"):
        with pytest.raises(UserError, match="move_target was changed in another script"):
            sync.main([source])
    assert (having("# ONE"), having("# OTHER")) == ({"dqn"}, {"c51"})
    sync.main(["dqn", "--only", "move_target"])
    assert "c51" in having("# ONE") and not having("# OTHER")


@pytest.mark.parametrize("algo", ALL)
def test_a_docstring_lists_only_real_differences_from_the_parent(algo):
    script = sync.Script(algo)
    for name in set(script.own) - {"Args", "Agent"}:
        parent = sync.Script(script.parent)
        assert name not in parent.spans or script.text(name) != parent.text(name), name


@pytest.mark.parametrize("algo", ALL)
def test_the_algorithm_comes_first(algo):
    text = (ROOT / f"algos/{algo}.py").read_text()
    rule = r"def (gae|\w*(targets|loss))\b"
    marks = [
        "class Args",
        "class Agent",
        rule,
        "def train",
        "# ---- The parts",
        "PRESETS",
        "def load",
    ]
    lines = [text.count("\n", 0, re.search(f"(?m)^{mark}", text).start()) + 1 for mark in marks]
    assert lines == sorted(lines) and lines[2] <= (
        100 if algo in LESSONS else 190 if "Embedding" in text else 150
    )


def test_the_first_lessons_are_the_shortest_scripts():
    by_length = sorted(ALL, key=lambda algo: len(sync.Script(algo).lines))
    assert set(by_length[:3]) == set(LESSONS)


def imports_of(path):
    """(module, name) for each import from the project, with relative ones resolved."""
    package = path.relative_to(ROOT).parent.parts
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else ()
            module = (*start, *filter(None, (node.module or "").split(".")))
            if module[0] in ("algos", "common", "tools"):
                yield from ((module, alias.name) for alias in node.names)


@pytest.mark.parametrize("path", SOURCE, ids=lambda path: str(path.relative_to(ROOT)))
def test_imports_point_one_way_and_private_names_stay_at_home(path):
    here = path.relative_to(ROOT).with_suffix("").parts
    for module, name in imports_of(path):
        assert not name.startswith("_"), name
        assert not module[-1].startswith("_") or module[:-1] == here[:-1], module
        assert module[0] == "common" or here[0] == "tools", module
        if here[0] == "common":
            assert LAYERS.index(module[1]) <= LAYERS.index(here[1]), module
    text = path.read_text()
    own = set(re.findall(r"(?:def |self\.)(_\w+)", text)) | {"_replace", "_make", "_exit"}
    reached = re.findall(r"(?<!torch\.cpu)\.(_[a-z]\w*)(?![\w ]* import)", text)
    assert set(reached) <= own


def test_no_two_modules_of_common_define_the_same_name():
    """An export puts them in one file."""
    files = [path.read_text() for path in SOURCE if "common" in path.parts]
    names = [
        name
        for text in files
        for name in re.findall(r"(?m)^(?:def |class )?(\w+)(?:\(|:| =)", text)
    ]
    assert {name for name in names if names.count(name) > 1} == {"__all__"}
