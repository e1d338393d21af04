"""The examples and the manual's code run as they are written."""

import re
import runpy

import pytest

from tests.support.scripts import ROOT, run


def test_reinforce_learns(capsys):
    runpy.run_path(str(ROOT / "examples" / "reinforce.py"), run_name="__main__")
    returns = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(returns) == 20
    assert returns[-1] > 2 * returns[0]


@pytest.mark.parametrize("name", ["ppo_by_hand", "ppo_with_torchrl"])
def test_ppo_learns(name, tmp_path):
    lines = run([ROOT / "examples" / f"{name}.py"], tmp_path).stdout.splitlines()
    returns = [float(line.split()[-1]) for line in lines if line.startswith("frames")]
    assert returns[-1] > 3 * returns[0]


def test_survive_crashes(capsys):
    with pytest.warns(RuntimeWarning, match="Restarting worker .*SIGSEGV"):
        runpy.run_path(str(ROOT / "examples" / "survive_crashes.py"), run_name="__main__")
    assert capsys.readouterr().out == "finished at 2000 frames\n"


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manual(page, tmp_path, monkeypatch):
    """A page's Python runs top to bottom, and its links lead somewhere."""
    monkeypatch.chdir(tmp_path)
    text = page.read_text()
    namespace = {"__name__": "__main__"}
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(compile(code, page.name, "exec"), namespace)
    namespace.clear()
    prose = re.sub(r"```.*?```|`[^`]*`", "", text, flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
            assert anchor in slugs, f"{path}#{anchor}"
