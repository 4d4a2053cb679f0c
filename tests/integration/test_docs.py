"""The manual's snippets run, its commands parse and its links lead somewhere."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest
import yaml

import lightning_bandits
from lightning_bandits.cli import COMMANDS, main

ROOT = Path(__file__).parents[2]
PAGES = {
    page.relative_to(ROOT).as_posix(): page
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}
RESEARCHER = "docs/tutorials/researcher.md"
ENGINEER = "docs/tutorials/engineer.md"
EXTENDING = "docs/extending.md"


def blocks(page, languages):
    return re.findall(
        rf"^```(?:{languages})\n(.*?)^```",
        page.read_text(encoding="utf-8"),
        re.DOTALL | re.MULTILINE,
    )


@pytest.fixture
def run_snippets(tmp_path, monkeypatch):
    """Run a page's Python in an empty folder, and return the names that it has set."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(name):
        scope = {}
        for snippet in blocks(PAGES[name], "python"):
            exec(compile(snippet, name, "exec"), scope)
        return scope

    return run


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name",
    [
        name
        for name, page in PAGES.items()
        if blocks(page, "python") and name not in (RESEARCHER, ENGINEER)
    ],
)
def test_snippets_run_in_an_empty_folder(name, run_snippets):
    run_snippets(name)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_researchers_tutorial_ends_with_a_table(run_snippets):
    scope = run_snippets(RESEARCHER)
    assert scope["result"].summary["error"].tolist() == ["", ""]
    assert Path("digits.png").exists()

    # The last step has the reader save two files.
    page = PAGES[RESEARCHER]
    (rule,) = [snippet for snippet in blocks(page, "python") if "class Optimistic" in snippet]
    (config,) = blocks(page, "yaml")
    Path("optimistic.py").write_text(rule)
    Path("mine.yaml").write_text(config)
    main(shlex.split("compare --config mine.yaml --rounds 50 --jobs 1 --wandb.mode disabled"))
    assert "Optimistic" in Path("runs/mine/table.md").read_text(encoding="utf-8")


@pytest.mark.slow
def test_the_engineers_tutorial_finds_the_hit(run_snippets):
    scope = run_snippets(ENGINEER)
    assert scope["predicted"].argmax() != 12
    assert scope["shown"][-10:].flatten().mode().values == 12
    assert scope["lift"]["low"] > 0
    assert scope["judged"].verdict == "worse"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_first_rule_runs_from_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("boltzmann.py").write_text(blocks(PAGES[EXTENDING], "python")[0])
    (command,) = blocks(PAGES[EXTENDING], "sh")
    flags = shlex.split(command.removeprefix("python train.py"))
    main(["train", *flags, *shlex.split("--rounds 20 --wandb.mode disabled --output_dir run")])
    assert json.loads(Path("run/summary.json").read_text())["algorithm"] == "Boltzmann"


@pytest.mark.parametrize(
    "line",
    [
        match[1] or f"train {match[2]}"
        for page in PAGES.values()
        for block in blocks(page, "sh|bash")
        for match in re.finditer(r"^lightning-bandits (.*)|train\.py (.*)", block, re.MULTILINE)
    ],
)
def test_commands_have_real_flags_and_presets(line, parses, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    is_comparison = line.startswith("compare")
    Path("mine.yaml").write_text("algorithms: {A: plugts.yaml}" if is_comparison else "nu: 1")
    assert parses(shlex.split(line, comments=True))


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for target, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[name].read_text(encoding="utf-8")
    ):
        path = PAGES[name].parent / target if target else PAGES[name]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def test_the_reference_has_every_public_name_and_command():
    api = PAGES["docs/api.md"].read_text(encoding="utf-8")
    documented = re.findall(r"^::: lightning_bandits\.(\w+)$", api, re.MULTILINE)
    assert sorted(documented) == sorted(lightning_bandits.__all__)

    settings = PAGES["docs/settings.md"].read_text(encoding="utf-8")
    assert re.findall(r"^## (.*)\n\n<!-- settings:", settings, re.MULTILINE) == list(COMMANDS)


def test_the_citation_and_the_changelog_have_this_version():
    citation = yaml.safe_load((ROOT / "CITATION.cff").read_text(encoding="utf-8"))
    assert citation["version"] == lightning_bandits.__version__
    assert f"\n## {citation['version']}\n" in PAGES["CHANGELOG.md"].read_text(encoding="utf-8")
