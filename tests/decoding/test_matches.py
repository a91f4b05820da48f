"""Which place in the text a guess is copied from."""

from array import array

from canter.lookahead.matches import Matches, SuffixMatch


def test_after_an_edit_the_copy_goes_on_where_it_left_off_and_not_at_the_latest_like_place():
    original = [*range(10, 22), 99, 5, 70, 71, 5, 80, 81]
    text = array("i", original)
    matches, match = Matches(text), SuffixMatch()
    for token in [*range(10, 22), 98, 5]:
        matches.add(tuple(text[-3:]), len(text))
        text.append(token)
        match = matches.following(match, tuple(text[-3:]))
    assert text[match.position] == 70
