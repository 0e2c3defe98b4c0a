import pytest

from zoo.text.stop_texts import find_stop_text, without_start_of


@pytest.mark.parametrize(("searched", "start"), [(0, 1), (3, 1), (4, 4), (5, 4), (6, None)])
def test_a_stop_text_counts_only_if_it_ends_in_the_new_text(searched, start):
    assert find_stop_text("abcdef", ["ef", "bcd", "x"], searched) == start


@pytest.mark.parametrize(
    ("text", "expected"), [("xaab", "x"), ("xa", "x"), ("xb", "x"), ("xc", "xc"), ("", "")]
)
def test_the_longest_start_of_any_mark_is_withheld(text, expected):
    marks = ["bc", "aabb"]
    assert without_start_of(text, marks) == expected
    assert without_start_of(text, marks[::-1]) == expected
