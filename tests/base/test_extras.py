"""The command in an error about a missing extra installs all that the extra does."""

import re
import shlex
import tomllib

import pytest
from packaging.requirements import Requirement

from emery.base.extras import PACKAGES
from tests.support.process import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]


def packages(requirements):
    found = set()
    for requirement in map(Requirement, requirements):
        if requirement.name == "emery":
            found = found.union(*(packages(EXTRAS[extra]) for extra in requirement.extras))
        else:
            found.add((requirement.name, *sorted(requirement.extras)))
    return found


@pytest.mark.parametrize("extra", PACKAGES)
def test_the_command_has_every_package_of_the_extra(extra):
    needed = packages(EXTRAS[extra]) - packages(PROJECT["dependencies"])
    assert packages(shlex.split(PACKAGES[extra])) == needed


def test_the_manual_lists_every_extra():
    page = (ROOT / "docs/installing.md").read_text()
    first_cells = " ".join(re.findall(r"^\| (.*?) \|", page, re.MULTILINE))
    for_users = [name for name in EXTRAS if not name.startswith(("test", "lint"))]
    assert [name for name in for_users if f"`{name}`" not in first_cells] == []
