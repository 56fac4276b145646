"""Simple patterns find the tokens that RE2 finds."""

import itertools

import pytest

from emery.ops.tokens import compile_simple, simple_pattern
from tests.support.text import TEXTS, re2_tokens

SETS = [".", "a", " ", r"\w", r"\W", r"\S", r"\s", r"\d", r"\.", "[a-z]", "[^ ,]", r"[\w\-\]^]"]
TEXT = "\v".join(TEXTS) + "".join(map(chr, range(300)))


@pytest.mark.parametrize("characters", SETS)
def test_repeated_sets(characters):
    repeats = ["", "+", "{2}", "{2,}", "{1,3}", f"{characters}+"]
    for repeat, edge, shortest in itertools.product(repeats, ["", r"\b"], [1, 2]):
        tokenexp = edge + characters + repeat + edge
        if pattern := simple_pattern(tokenexp, (), shortest):
            expected = re2_tokens(TEXT, tokenexp, mincharnum=shortest)
            assert compile_simple(pattern).findall(TEXT) == expected, tokenexp
        else:
            assert edge or shortest > 1


@pytest.mark.parametrize("separators", [(" ",), (r"\s+", ",", r"\."), (r"\W",), ("[^a-z]{1,2}",)])
def test_separators(separators):
    tokens = compile_simple(simple_pattern("", separators, 1)).findall(TEXT)
    assert tokens == re2_tokens(TEXT, separators=separators)


@pytest.mark.parametrize(
    "tokenexp",
    [
        "a*",
        "a+?",
        "ab",
        "a|b",
        "(?i)a",
        "é+",
        r"\pL+",
        r"[\x{e9}]",
        "[[:alpha:]]",
        r"\b\w",
        r"\b.+\b",
    ],
)
def test_other_patterns_are_left_to_re2(tokenexp):
    assert simple_pattern(tokenexp, (), 1) is None


@pytest.mark.parametrize("separator", ["", "--", "-{2,}", r"\ba\b"])
def test_other_separators_are_left_to_re2(separator):
    assert simple_pattern("", (" ", separator), 1) is None
