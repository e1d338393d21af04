"""The examples, the manual's code and the docstrings' examples run as they are written."""

import doctest
import importlib
import re
import runpy

import pytest
import torch

from tests.support.scripts import ROOT, run

TUTORIAL = ROOT / "docs" / "tutorial.md"
#: Pages that train: their number of frames, a number for a short run, and what the full run claims.
LEARNING = {
    "docs/how-to/action-masks.md": ("51_200", "512", "result.mean_return > 6"),
    "docs/how-to/self-play.md": ("24_576", "512", "wins[0] > 0.85 and wins[1] > 0.5"),
}
PAGES = [ROOT / "README.md", ROOT / "examples" / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.glob("rollstream/**/*.py"))
    if ">>> " in path.read_text()
]


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    """Examples write files, and some set torch's threads, which later tests must not inherit."""
    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def python_of(page):
    """The page's Python, with its prose blanked so that a traceback gives the page's own lines."""
    parts = re.split(r"(?<=```python\n)(.*?)(?=```)", page.read_text(), flags=re.DOTALL)
    return "".join(part if i % 2 else "\n" * part.count("\n") for i, part in enumerate(parts))


def execute(code, page, then=""):
    namespace = {"__name__": "__main__"}
    try:
        exec(compile(f"{code}\n{then}", str(page), "exec"), namespace)
    finally:
        namespace.clear()  # frees any collector that the page left open


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page != TUTORIAL and python_of(page).strip()], ids=name_of
)
def test_a_page_runs(page):
    code = python_of(page)
    if name_of(page) in LEARNING:
        full, short, _ = LEARNING[name_of(page)]
        assert full in code
        code = code.replace(full, short)
    execute(code, page)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", LEARNING)
def test_a_page_learns(name):
    execute(python_of(ROOT / name), ROOT / name, then=f"assert {LEARNING[name][2]}")


def test_the_tutorial_runs_with_less_training():
    code = python_of(TUTORIAL).replace("=30_000", "=2048").replace("=32_000", "=4096")
    execute(code, TUTORIAL, then="assert resumed.collected_frames == 4096")


@pytest.mark.exhaustive
def test_the_tutorial_learns():
    claims = "assert untrained.mean_return < 40 and trained.mean_return > 450"
    execute(python_of(TUTORIAL), TUTORIAL, then=claims)


def without_code_blocks(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links_of(page):
    prose = re.sub(r"`[^`]*`", "", without_code_blocks(page))
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", without_code_blocks(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_links_lead_somewhere():
    broken = [
        f"{name_of(page)}: {target}#{anchor}"
        for page in PAGES
        for target, anchor in links_of(page)
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]
    assert broken == []


@pytest.mark.parametrize(
    ("index", "pattern"),
    [("docs/index.md", "docs/**/*.md"), ("examples/README.md", "examples/*.py")],
)
def test_an_index_lists_everything(index, pattern):
    listed = {ROOT / index, *(target for target, _ in links_of(ROOT / index))}
    assert set(ROOT.glob(pattern)) - listed == set()


@pytest.mark.parametrize("name", MODULES)
def test_docstring_examples(name):
    module = importlib.import_module(name)
    result = doctest.testmod(module, verbose=False, optionflags=doctest.ELLIPSIS)
    assert result.attempted and not result.failed


def test_reinforce_learns(capsys):
    runpy.run_path(str(ROOT / "examples" / "reinforce.py"), run_name="__main__")
    returns = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(returns) == 20
    assert returns[-1] > 2 * returns[0]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["ppo_by_hand", "ppo_with_torchrl"])
def test_ppo_learns(name, tmp_path):
    lines = run([ROOT / "examples" / f"{name}.py"], tmp_path).stdout.splitlines()
    returns = [float(line.split()[-1]) for line in lines if line.startswith("frames")]
    assert returns[-1] > 3 * returns[0]


@pytest.mark.exhaustive
def test_impala_learns(tmp_path):
    lines = run([ROOT / "examples" / "impala.py"], tmp_path).stdout.splitlines()
    returns = [float(line.split()[-1]) for line in lines]
    assert returns[0] < 40 and max(returns) > 150


def test_survive_crashes(capsys):
    with pytest.warns(RuntimeWarning, match="Restarting worker .*SIGSEGV"):
        runpy.run_path(str(ROOT / "examples" / "survive_crashes.py"), run_name="__main__")
    assert capsys.readouterr().out == "finished at 2000 frames\n"
