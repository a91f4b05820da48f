import base64
import json
import random
import time

import numpy as np
import pytest
import tokenizers

from canter.checkpoint import GgufText, HubText, open_text
from canter.errors import ModelError, RequestError, UnsupportedError
from canter.text.tokenizer import Tokenizer
from canter.text.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from tests.text.vocabularies import CONTROLS, byte_level, sentence_piece, spelled

MIXED = "Élan 2024-10-03 naïve 你好，世界 привет مرحبا नमस्ते 👩‍👩‍👧 🦙\r\n\tdef f(x):\n        return x**2  # IT'S  \n\n"


@pytest.mark.parametrize("name", ["deepseek-llm", "gpt-2", "llama-bpe", "llama-spm", "qwen2", "starcoder"])
def test_published_vocabularies_give_the_expected_ids(shared, name):
    path = shared / "vocabularies" / f"ggml-vocab-{name}.gguf"
    cases = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [
        [int(token) for token in line.split()] for line in path.with_suffix(".gguf.out").read_text().splitlines()
    ]
    tokenizer = Tokenizer.open(open_text(path))
    assert tokenizer.encode(cases[-1]) == expected[-1]  # through an encoder made for this text alone
    assert [tokenizer.encode(case) for case in cases] == expected
    assert [tokenizer.decode(ids) for ids in expected] == cases
    if name == "llama-bpe":
        assert tokenizer.encode(" например") == [111797]


def test_the_real_model_gives_its_own_ids_from_either_kind_of_file(real_model):
    source = open_text(real_model)
    path = source.folder / "tokenizer.json"
    reference = tokenizers.Tokenizer.from_file(str(path))
    model = json.loads(path.read_bytes())["model"]
    pieces = sorted(model["vocab"], key=model["vocab"].get)
    types = np.array([3 if token in reference.get_added_tokens_decoder() else 1 for token in range(len(pieces))])
    keys = {"model": "gpt2", "pre": "smollm", "tokens": pieces, "token_type": types, "merges": model["merges"]}
    as_gguf = GgufText({f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    for tokenizer in map(Tokenizer.open, (source, as_gguf)):
        for text in (MIXED, f"<|im_start|>user\n{MIXED * 50}<|im_end|>"):
            assert tokenizer.encode(text, add_special=True) == reference.encode(text).ids
            assert tokenizer.decode(tokenizer.encode(text)) == text
        assert sorted(spelled(tokenizer, tokenizer.end_tokens)) == ["<|endoftext|>", "<|im_end|>"]


@pytest.mark.parametrize("make", [byte_level, sentence_piece])
def test_the_first_texts_get_the_same_ids_as_later_ones(make):
    warm, choose = make(), random.Random(0)
    warm.prepare()
    for _ in range(60):
        text = "".join(choose.choices(["a", "b", "c", " ", "Z", "12", "é", "\n", "<think>", *CONTROLS], k=12))
        assert make().encode(text) == warm.encode(text)


@pytest.mark.parametrize("pre", {family: name for name, family in PRE_TOKENIZERS.items()}.values())
def test_every_family_keeps_all_of_the_text_in_near_linear_time(pre):
    tokenizer = byte_level(pre=pre)
    start = time.process_time()
    for text in (MIXED, "Z" * 131072, " " * 65536 + "x"):
        assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text))).decode() == text
    assert time.process_time() - start < 3


def test_only_some_families_take_a_word_that_no_merge_reaches():
    assert len(byte_level(pre="llama3").encode("cab")) == 1
    assert len(byte_level(pre="qwen2").encode("cab")) == 2


@pytest.mark.parametrize(("architecture", "guess", "count"), [("qwen3", "qwen2", 2), ("llama", "llama3", 1)])
def test_a_missing_pre_tokenizer_is_guessed_and_logged(caplog, architecture, guess, count):
    assert len(byte_level(architecture=architecture, pre=None).encode("12")) == count
    assert guess in caplog.text


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"pre": "martian"}, UnsupportedError, "martian"),
        ({"model": "rwkv"}, UnsupportedError, "rwkv"),
        ({"merges": None}, ModelError, "tokenizer.ggml.merges is missing"),
        ({"tokens": 7}, ModelError, "tokenizer.ggml.tokens"),
        ({"token_type": np.ones(3)}, ModelError, "token_type has 3 values"),
        ({"merges": ["a nowhere"]}, ModelError, "tokenizer is not valid"),
        ({"merges": ["ab"]}, ModelError, "tokenizer is not valid"),
    ],
)
def test_a_vocabulary_that_cannot_be_used_is_refused_by_name(changes, error, words):
    with pytest.raises(error, match=words):
        byte_level(**changes).prepare()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [" ab", "</s>", " ab"]),
        ({"metaspace.prepend_scheme": "first"}, [" ab", "</s>", "ab"]),
        ({"add_space_prefix": False}, ["ab", "</s>", "ab"]),
    ],
)
def test_sentence_piece_puts_a_space_where_its_file_says(changes, expected):
    tokenizer = sentence_piece(**changes)
    assert spelled(tokenizer, tokenizer.encode("ab</s>ab")) == expected


@pytest.mark.parametrize("pre", [None, "default"])
@pytest.mark.parametrize(
    ("architecture", "token", "named"),
    [
        ("llama", "<|eot_id|>", "llama-bpe"),
        ("smollm3", "<|eot_id|>", "smaug-bpe"),
        ("llama", "[INST]", "tekken"),
        ("llama", "<jupyter_start>", "smollm"),
        ("qwen3", "<|im_end|>", "qwen2"),
    ],
)
def test_a_file_that_names_no_pre_tokenizer_is_known_by_its_tokens(pre, architecture, token, named):
    unnamed, expected = (byte_level(["<s>", "</s>", token], architecture, pre=name) for name in (pre, named))
    for text in ("cab", "1212 e\u0301", MIXED):
        assert unnamed.encode(text, add_special=True) == expected.encode(text, add_special=True)


def test_smollm3_takes_whole_words_as_llama_3_does_but_adds_no_bos():
    assert byte_level(pre="smaug-bpe").encode("cab", add_special=True) == byte_level(pre="llama3").encode("cab")


@pytest.mark.parametrize("pre", ["qwen2", "qwen35", "deepseek-r1-qwen", "olmo", "command-r"])
def test_accents_are_composed_where_the_familys_tokenizer_does_so(pre):
    assert byte_level(pre=pre).encode("e\u0301") == byte_level(pre=pre).encode("é")
    for other in (byte_level(pre=pre, **{"normalizer.nfc": False}), byte_level(pre="llama3")):
        assert other.encode("e\u0301") != other.encode("é")


def test_mistrals_vocabulary_adds_a_space_only_before_the_whole_text():
    tokenizer = sentence_piece(controls=["<s>", "</s>", "[INST]"])
    assert spelled(tokenizer, tokenizer.encode("ab[INST] ab")) == [" ab", "[INST]", " ab"]
    assert spelled(tokenizer, tokenizer.encode(" ab")) == [" ", " ab"]


def test_gemmas_user_defined_pieces_are_whole_though_the_file_calls_them_normal():
    scores = np.array([0] * (5 + 256 + 2) + [-0.0, *range(-1, -8, -1)], np.float32)
    tokenizer = sentence_piece("gemma3", more=["<table>", "▁▁▁"], scores=scores)
    assert spelled(tokenizer, tokenizer.encode("<table>   ab ab")) == ["<table>", "   ", "ab", " ab"]


def test_phis_markers_swallow_white_space():
    tokenizer = byte_level([*CONTROLS, "<|im_sep|>"], "phi3")
    assert spelled(tokenizer, tokenizer.encode("<|im_sep|>\nab <|im_end|>")) == ["<|im_sep|>", "ab", "<|im_end|>"]


def test_a_file_may_list_several_end_tokens():
    assert byte_level(["<s>", "</s>", "<stop>"], eos_token_ids=np.array([1, 2, 99999])).end_tokens == {1, 2}


@pytest.mark.parametrize(("suffix", "expected"), [("ab", ["ab"]), (" ab", [" ab"]), ("\n", ["\n"])])
def test_code_llama_has_a_space_before_the_prefix_and_none_before_the_suffix(suffix, expected):
    tokenizer = sentence_piece(more=["▁<PRE>", "▁<SUF>", "▁<MID>"])
    assert spelled(tokenizer, tokenizer.encode_gap("ab", suffix)) == [
        "<s>",
        " <PRE>",
        " ab",
        " <SUF>",
        *expected,
        " <MID>",
    ]


def test_add_special_gives_one_bos():
    tokenizer = byte_level()
    assert (
        tokenizer.encode("a", add_special=True)
        == tokenizer.encode("<s>a", add_special=True)
        == tokenizer.encode("<s>a")
    )
    assert byte_level(add_bos_token=False).encode("", add_special=True) == []


@pytest.mark.parametrize(
    ("controls", "ends"),
    [
        (["<|im_start|>", "<|im_end|>"], ["<|im_end|>"]),
        (["<|end|>", "<|user|>"], ["<|end|>"]),
        (["<|end|>", "<|return|>", "<|call|>"], ["<|return|>", "<|call|>"]),
        (["<|user|>", "<|observation|>", "<|assistant|>"], ["<|user|>", "<|observation|>"]),
    ],
)
def test_a_turn_ends_at_its_familys_markers(controls, ends):
    tokenizer = byte_level(["<s>", "</s>", *controls])
    assert spelled(tokenizer, sorted(tokenizer.end_tokens)) == ["</s>", *ends]


def test_tokens_are_found_by_their_text():
    tokenizer = byte_level([*CONTROLS, "<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>"])
    assert tokenizer.fill_in_middle == (4, 6, 5)
    assert [tokenizer.token_id(" ab")] == tokenizer.encode(" ab")
    assert tokenizer.token_id("abab") is None
    assert tokenizer.is_control(tokenizer.token_id("</s>"))
    assert not tokenizer.is_control(tokenizer.token_id("<think>"))


def test_bad_text_and_bad_ids_are_request_errors():
    tokenizer = byte_level()
    with pytest.raises(RequestError, match="lone surrogate"):
        tokenizer.encode("a\ud800")
    for token in (-1, len(tokenizer), "a"):
        with pytest.raises(RequestError, match="not a token id"):
            tokenizer.decode([token])
    assert tokenizer.token_bytes(len(tokenizer)) == b""


def test_a_folder_is_read_as_editors_save_it(tmp_path):
    original = sentence_piece()
    with pytest.raises(ModelError, match=r"no tokenizer\.json"):
        Tokenizer.open(HubText(tmp_path))
    (tmp_path / "tokenizer.json").write_text(original._encoder.to_str(), encoding="utf-8-sig")
    settings = {
        "bos_token": {"content": "<s>"},
        "add_bos_token": True,
        "added_tokens_decoder": {str(len(original)): {"content": "<|end|>", "special": False}},
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    tokenizer = Tokenizer.open(HubText(tmp_path))
    assert tokenizer.encode(MIXED, add_special=True) == original.encode(MIXED, add_special=True)
    assert tokenizer.decode(tokenizer.encode(MIXED)) == MIXED
    assert tokenizer.encode("<|end|>") == [len(original)]
    assert tokenizer.is_control(len(original))
    (tmp_path / "tokenizer.json").write_text("<html>")
    with pytest.raises(ModelError, match=r"tokenizer\.json"):
        Tokenizer.open(HubText(tmp_path))


def test_a_folder_may_hold_tiktokens_ranks_instead(tmp_path):
    ranked = [*(bytes([byte]) for byte in range(256)), b"bc", b"ab", b" a", b"aB", b"xyz"]
    lines = [b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(ranked)]
    (tmp_path / "tiktoken.model").write_bytes(b"".join(lines))
    settings = {"eos_token": "[END]", "added_tokens_decoder": {"262": {"content": "[END]", "special": True}}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings | {"tokenizer_class": "QWenTokenizer"}))
    with pytest.raises(ModelError, match=r"has no tokenizer\.json"):
        Tokenizer.open(HubText(tmp_path))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings | {"tokenizer_class": "TikTokenTokenizer"}))
    tokenizer = Tokenizer.open(HubText(tmp_path))
    assert spelled(tokenizer, tokenizer.encode("abc\naB\nxyz[END]")) == [
        "a",
        "bc",
        "\n",
        "a",
        "B",
        "\n",
        "xyz",
        "[END]",
    ]
    assert tokenizer.end_tokens == {262}
