"""Every public name, parameter and command-line flag of each release is still there."""

import json

import pytest

from tests.releases import RELEASES
from tests.releases.surface import find_breaks, public_surface


def test_a_release_is_recorded():
    assert RELEASES


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_nothing_is_removed_or_reordered(release):
    released = json.loads((release / "surface.json").read_text())
    assert find_breaks(released, public_surface()) == {}


@pytest.mark.parametrize(
    ("current", "broken"),
    [
        ({"emery.f": "a b c", "emery run": "--a --new -b", "emery.g": ""}, []),
        ({"emery.f": "b a", "emery run": "--a -b"}, ["emery.f"]),
        ({"emery.f": "a new b", "emery run": "--a"}, ["emery.f", "emery run"]),
        ({"emery.f": "a bc"}, ["emery.f", "emery run"]),
    ],
)
def test_only_additions_are_compatible(current, broken):
    assert list(find_breaks({"emery.f": "a b", "emery run": "--a -b"}, current)) == broken


def test_a_keyword_may_be_added_before_the_remaining_keywords():
    assert not find_breaks({"emery.f": "a rest"}, {"emery.f": "a new rest"})
    assert find_breaks({"emery.f": "a rest"}, {"emery.f": "new a rest"})
