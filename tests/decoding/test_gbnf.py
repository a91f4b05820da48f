"""GBNF matches what it matches in llama.cpp, which has no lexer."""

import itertools
import random
from functools import cache

import pytest

from canter.decoding.grammar import gbnf, lexemes, overruns
from canter.errors import RequestError
from tests.api.toys import START
from tests.decoding.test_grammar import compiled, walker

# A grammar, texts that it matches, and texts that it does not
CASES = {
    "any character": ('root ::= "a" .* "z"', ["az", "a\nz", "az\r𝄞z"], ["a", "az\n"]),
    "beyond the first plane": (r"root ::= [\U0001F400-\U0001F43F]", ["🐀", "🐿"], ["👀", "U"]),
    "escapes": (r'root ::= "\x41\u00e9\U0001F400\t\"\\\[\]\-\x7f"', ['Aé🐀\t"\\[]-\x7f'], []),
    "signs in a class": (r"root ::= [a&&b~~[^/ -]+", ["a&~[^/ -"], ["c"]),
    "dashes": (r"root ::= [a\-c] [-x] [+--] [z-a0]", ["--,0", "cx-0"], ["b-,0", "a-,m"]),
    "negated": (r"root ::= [^a-c\n]", ["d", "\r", "𝄞"], ["b", "\n"]),
    "empty parts": ('root ::= | "a" () "" [] ( | "b")', ["", "a", "ab"], ["b"]),
    "counts": ('root ::= "ab"{ 2 } "c"{1,} "d"{0,2} "e"{0} "f"+?', ["ababc", "ababccddff"], ["abc", "ababce"]),
    "names": ('root ::= start Start 1-a\nstart ::= "a"\nStart ::= "b"\n1-a ::= "c"', ["abc"], ["aac"]),
    "the last definition": ('root ::= "a"\nroot ::= "b" # or "c"', ["b"], ["a", "c"]),
    "raw line breaks": ('root ::= "a\r\n#b" |\n (\n"c" # d\n)', ["a\r\n#b", "c"], ["a\n#b"]),
    "giving text back": ('root ::= [a-z]+ "ing" | "(" root ")"', ["singing", "((ring))"], ["sings", "(ing)"]),
    "a longer literal": ('root ::= "abc" | "a" "b" "d" root', ["abc", "abdabc"], ["abd"]),
    "a loop in a loop": ('root ::= ([a-z]+ | "(" root ")")+', ["ab(c(d)ef)"], ["a()"]),
    "two such loops": ('root ::= loop loop\nloop ::= ([a-z]+ | "(" root ")")+', ["ab", "a(bc)"], ["a", "a(b)"]),
    "a shared first byte": ('root ::= [あ-ん]+ "ア" root?', ["あア", "ああアんア"], ["アア"]),
}


@pytest.mark.parametrize(("source", "good", "bad"), CASES.values(), ids=CASES)
def test_the_language_is_that_of_llama_cpp(source, good, bad):
    grammar, _ = compiled("grammar", source)
    assert [text for text in good + bad if walker().accepts(grammar, text)] == good


def test_tokens_are_matched_by_name_or_id():
    walk = walker()
    a, b, c = (walk.tokenizer.token_id(letter) for letter in "abc")
    grammar = compiled("grammar", f'root ::= {START} !<[{a},{b}]>* <[{a}-{b}]> "c"')[0].copy()
    assert walk.allowed(grammar) == [walk.tokenizer.token_id(START)]
    for token in (walk.tokenizer.token_id(START), c, c):
        grammar.advance(token)
        assert {a, b, c} <= set(walk.allowed(grammar)) and not walk.tokenizer.end_tokens & set(walk.allowed(grammar))
    grammar.advance(b)
    assert walk.allowed(grammar) == [c]


@pytest.mark.parametrize(
    "rest", ['("a"', '"a")', "*", '"a"{2,1}', r'"\d"', r'"\U00110000"', "<none>", "[a", '"a"{,2}', '"a" ; "b"']
)
def test_a_malformed_grammar_is_refused(rest):
    with pytest.raises(RequestError, match="not valid GBNF"):
        compiled("grammar", f"root ::= {rest}")


@pytest.mark.parametrize(
    "source",
    [
        'root ::= string | [0-9]+ | "[" root ("," " "? root)* "]"\nstring ::= "\\"" [^"]* "\\""',
        'root ::= item+\nitem ::= text | "<b>" root "</b>"\ntext ::= [^<]+',
    ],
)
def test_terminals_stay_whole_where_none_can_overrun(source):
    lines = lexemes.lark(gbnf.parse(source, walker().grammars.vocabulary())).splitlines()
    assert len([line for line in lines if line.startswith("r")]) == 3  # only those on the cycle


LETTERS = "abあア"


def random_item(rng, depth):
    """Its GBNF, and a function that gives the places where it can end from one where it begins."""
    match rng.randrange(7 if depth else 4):
        case 0 | 1:
            word = "".join(rng.choices(LETTERS, k=rng.randint(1, 3)))
            return f'"{word}"', lambda text, at, rule: {at + len(word)} if text.startswith(word, at) else set()
        case 2 | 3:
            some = rng.sample(LETTERS, 2)
            return f"[{''.join(some)}]", lambda text, at, rule: {at + 1} if text[at : at + 1] in some else set()
        case 4:  # llama.cpp refuses left recursion
            letter = rng.choice(LETTERS)
            return f'("{letter}" root)', lambda text, at, rule: rule(at + 1) if text.startswith(letter, at) else set()
        case 5:
            source, ends = random_choice(rng, depth - 1)
            return f"({source})", ends
    source, ends = random_item(rng, depth - 1)
    sign, least, most = rng.choice([("*", 0, 9), ("+", 1, 9), ("?", 0, 1), ("{2,3}", 2, 3), ("{1,12}", 1, 12)])
    return source + sign, lambda *place: set().union(*reached([ends] * most, *place)[least:])


def reached(items, text, at, rule):
    places = [{at}]
    for ends in items:
        places.append({end for start in places[-1] for end in ends(text, start, rule)})
    return places


def random_choice(rng, depth):
    sequences = [[random_item(rng, depth) for _ in range(rng.randint(1, 3))] for _ in range(rng.randint(1, 3))]
    source = " | ".join(" ".join(source for source, _ in items) for items in sequences)
    return source, lambda *place: set().union(*(reached([e for _, e in items], *place)[-1] for items in sequences))


def random_grammar(seed):
    """Its source, and a plain matcher for it. It always has recursion, and a way out of it."""
    source, ends = random_choice(random.Random(seed), 2)

    def matches(text):
        @cache
        def rule(at):
            nested = rule(at + 1) if text.startswith("b", at) else set()
            return ends(text, at, rule) | nested | ({at + 1} if text.startswith("a", at) else set())

        return len(text) in rule(0)

    return f'root ::= {source} | "b" root | "a"', matches


@pytest.mark.parametrize("seed", range(20))
def test_random_recursive_grammars_agree_with_a_plain_matcher(seed, monkeypatch):
    if seed % 5 == 0:
        monkeypatch.setattr(overruns, "_MAX_STEPS", 10)
    source, matches = random_grammar(seed)
    grammar, _ = compiled("grammar", source)
    texts = ["".join(letters) for length in range(5) for letters in itertools.product(LETTERS, repeat=length)]
    assert [text for text in texts if walker().accepts(grammar, text)] == list(filter(matches, texts)), source
