"""The source uses American spelling, so that one search finds every use of a term."""

import re

from tests.support.process import ROOT

_BRITISH = re.compile(r"[a-z]{2,}(?:[aei]l|an|[aeo]r|en|gn|ic|im|it|nt|on|rd|es)is(?:e|ing|ation)")
# A module that released pickles name.
_ALLOWED = re.compile(r'"emery\.quantising"')


def test_no_british_ise_forms():
    found = {
        f"{path.relative_to(ROOT)}: {word}"
        for path in (ROOT / "src").rglob("*.py")
        for word in _BRITISH.findall(_ALLOWED.sub("", path.read_text()).lower())
    }
    assert found == set()
