"""The examples in each release's manual still run unchanged."""

import pytest

from tests.manual.examples import SHELL_PAGES, code_blocks, find_examples, read_manual
from tests.releases import RELEASES
from tests.support.process import ROOT


def read_recorded_manual(release):
    return {page.stem: page.read_text() for page in sorted(release.glob("manual/*.txt"))}


def changed_examples():
    """The released examples that tests/manual does not run already, each of them once."""
    seen = set(find_examples(read_manual(ROOT)).values())
    for release in RELEASES:
        for name, example in find_examples(read_recorded_manual(release)).items():
            if example not in seen:
                seen.add(example)
                yield pytest.param(example, id=f"{release.name}-{name}")


@pytest.mark.parametrize("example", list(changed_examples()))
def test_example(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example.run()


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_every_page_of_shell_examples_has_a_runner(release):
    manual = read_recorded_manual(release)
    pages = {page for page, text in manual.items() if code_blocks(text, "sh")}
    assert pages
    assert pages <= {*SHELL_PAGES, "README"}  # The README's commands run the tests themselves.
