"""Chatting through the page, in a real Chromium against a real server."""

from playwright.sync_api import expect

from canter.api.protocol import Chunk
from canter.errors import RequestError
from tests.server.browser import FOREVER, ask, button, expect_thread, last_answer, open_tab, send
from tests.server.harness import Scripted, running, say, think, wait_until
from tests.server.test_library import ScriptedCatalog, serving

pytest_plugins = ["tests.server.chromium"]

CLEAR = "rgba(0, 0, 0, 0)"


def sent(backend):
    return [(message["role"], message["content"]) for message in backend.requests[-1].input.messages]


def test_a_conversation_by_keyboard_sends_its_history(tab, backend):
    expect(tab.locator("#model")).to_have_text("scripted")
    for key in ["Enter", "a", "Shift+Enter", "b", "Enter"]:
        tab.keyboard.press(key)
    expect(last_answer(tab).locator(".figures")).to_have_text("100 tokens/s · 1.83 per step · 11 tokens")
    ask(tab, "c")
    assert sent(backend) == [("user", "a\nb"), ("assistant", "Hello there"), ("user", "c")]

    tab.keyboard.press("Shift+Tab")
    expect(button(tab, "Regenerate").last).to_be_focused()


def test_the_switch_colours_exactly_the_guessed_text(tab, backend):
    script = [("🐎 **bo", False), ("ld** é", True), ("\n\n> - quo", False), ("ted\n\n```\nx", True), (" = 1", False)]
    backend.script = [say(text, guessed) for text, guessed in script]
    guesses = ask(tab, "Go").locator(".guess")
    assert guesses.all_text_contents() == ["ld", " é", "ted", "x"]
    expect(guesses.first).to_have_css("background-color", CLEAR)
    tab.get_by_role("switch", name="Guesses").check()
    tab.reload()
    expect(guesses.first).not_to_have_css("background-color", CLEAR)


def test_reasoning_is_folded_and_stop_ends_the_work_and_keeps_the_text(tab, backend):
    backend.script = [think("Let me see."), say("So far"), FOREVER]
    send(tab, "Go")
    expect_thread(tab, "Go", "So far")
    expect(tab.get_by_text("Let me see.")).to_be_hidden()
    tab.locator(".assistant summary").click()
    expect(tab.get_by_text("Let me see.")).to_be_visible()

    button(tab, "Stop").click()
    expect(last_answer(tab).locator(".figures")).to_have_text("Stopped")
    expect_thread(tab, "Go", "So far")
    wait_until(lambda: backend.active == 0)

    send(tab, "Again")
    expect_thread(tab, "Go", "So far", "Again", "So far")
    tab.keyboard.press("Escape")
    expect(last_answer(tab).locator(".figures")).to_have_text("Stopped")


def test_regenerating_keeps_the_earlier_answer_and_what_followed(tab, backend):
    backend.script = lambda _: [say(f"Answer {len(backend.requests)}")]
    ask(tab, "One")
    ask(tab, "Two")
    button(tab, "Regenerate").first.click()
    expect_thread(tab, "One", "Answer 3")
    assert sent(backend) == [("user", "One")]
    button(tab, "Previous version").click()
    expect_thread(tab, "One", "Answer 1", "Two", "Answer 2")
    expect(button(tab, "Next version")).to_be_focused()


def test_an_answer_goes_on_while_another_conversation_is_open(tab, backend):
    backend.script = [say("Slow"), FOREVER]
    send(tab, "First")
    expect_thread(tab, "First", "Slow")
    backend.script = [say("Quick")]
    tab.get_by_role("link", name="New chat").click()
    expect_thread(tab)
    ask(tab, "Second")
    assert sent(backend) == [("user", "Second")]
    tab.get_by_role("link", name="First").click()
    expect_thread(tab, "First", "Slow")
    expect(button(tab, "Stop")).to_be_visible()


def test_each_way_that_an_answer_fails_is_named(tab, backend):
    backend.script = [say("Half"), 0.01, RequestError("the <b>grammar</b> is stuck")]
    expect(ask(tab, "Go").locator(".error")).to_contain_text("the <b>grammar</b> is stuck")
    expect_thread(tab, "Go", "Half")

    backend.script = [say("Long"), Chunk(finish_reason="length")]
    expect(ask(tab, "Go").locator(".figures")).to_contain_text("Reached the token limit")
    expect(ask(tab, "x" * 5000).locator(".error")).to_contain_text("the context is 4096")

    tab.route("**/completions", lambda route: route.fulfill(body='data: {"choices": [{"delta": {"content": "a"}}]}\n'))
    expect(ask(tab, "Go").locator(".error")).to_contain_text("closed before the answer was complete")
    tab.route("**/completions", lambda route: route.abort())
    expect(ask(tab, "Go").locator(".error")).to_contain_text("cannot be reached")


def test_settings_last_and_reach_the_model(tab, backend):
    button(tab, "Settings").click()
    tab.get_by_label("Top-p").fill("7")
    button(tab, "Done").click()
    expect(tab.get_by_label("Top-p")).to_be_focused()  # the dialog stays, on the value that is out of range
    for label, value in {"System message": "Be brief.", "Temperature": "0", "Top-p": "0.9", "Token limit": "7"}.items():
        tab.get_by_label(label).fill(value)
    tab.get_by_role("combobox", name="Reasoning").select_option("Off")
    button(tab, "Done").click()
    tab.reload()

    ask(tab, "Go")
    request = backend.requests[-1]
    assert sent(backend) == [("system", "Be brief."), ("user", "Go")]
    assert (request.options.get("temperature"), request.options.get("top_p"), request.options.get("max_tokens")) == (
        0,
        0.9,
        7,
    )
    assert (request.options.get("top_k"), request.options.get("seed"), request.input.reasoning) == (None, None, False)


def test_the_theme_follows_the_system_until_it_is_set(tab):
    def light():
        colour = tab.evaluate("getComputedStyle(document.documentElement).backgroundColor")
        return int(colour.removeprefix("rgb(").split(",")[0]) > 128

    assert light()
    tab.emulate_media(color_scheme="dark")
    assert not light()
    button(tab, "Settings").click()
    tab.get_by_role("combobox", name="Theme").select_option("Light")
    assert light()


def test_a_key_is_asked_for_until_it_is_right_and_is_not_kept_on_disk(open_profile):
    with running(Scripted(), api_key="sesame") as address:
        tab = open_tab(open_profile(address))
        for hint, key in [("needs its API key", "wröng ✓"), ("refused this key", "wrong"), ("refused this", "sesame")]:
            expect(tab.get_by_label("API key")).to_be_visible()
            expect(tab.locator("#key-hint")).to_contain_text(hint)
            tab.get_by_label("API key").fill(key)
            tab.keyboard.press("Enter")
        expect(tab.locator("#model")).to_have_text("scripted")
        tab.reload()
        ask(tab, "Go")
        expect_thread(tab, "Go", "Hello there")
        assert "sesame" not in tab.evaluate("JSON.stringify(localStorage)")


def test_text_stays_text_and_code_is_copied_exactly(open_profile, backend):
    markup = '<img src="/missing.png" onerror="alert(1)"><script>alert(1)</script> &amp;'
    code = f"if a < b:\n\n\tprint('*é*')  # {markup}"
    backend.script = [think(markup), say(f"{markup}\n\n```<i>py\n{code}\n```")]
    tab = open_tab(open_profile(permissions=["clipboard-read", "clipboard-write"]))
    answer = ask(tab, f"**a** {markup}")
    answer.locator("summary").click()
    expect(answer.locator(".prose > p")).to_have_text([markup, markup])
    expect(tab.locator(".user .content")).to_have_text(f"**a** {markup}")
    expect(tab.locator(":is(#messages, #conversations) :is(img, script, i, strong)")).to_have_count(0)

    button(answer, "Copy").click()
    assert tab.evaluate("navigator.clipboard.readText()") == code
    # Over plain HTTP from another machine, there is no clipboard object.
    tab.evaluate("window.clipboard = navigator.clipboard; delete Navigator.prototype.clipboard")
    button(tab, "Copy message").first.click()
    assert tab.evaluate("clipboard.readText()") == f"**a** {markup}"


def test_the_end_stays_in_sight_until_the_reader_scrolls_up(tab, backend):
    backend.script = [say("Line\n\n" * 60), *[step for _ in range(2000) for step in (say("More\n\n"), 0.02)]]
    send(tab, "Go")
    lines = tab.locator(".assistant .content p")
    expect(lines.nth(62)).to_be_attached()
    expect(lines.last).to_be_in_viewport()
    tab.locator("#scroller").evaluate("scroller => scroller.scrollTop = 0")
    expect(lines.nth(lines.count() + 3)).to_be_attached()
    expect(lines.first).to_be_in_viewport()
    button(tab, "Scroll to the end").click()
    expect(lines.last).to_be_in_viewport()


def test_a_phone_has_a_drawer_and_nothing_wider_than_its_screen(open_profile, backend):
    wide = "w" * 200
    backend.script = [say(f"{wide}\n\n```{wide}\n{wide}\n```\n\n|{wide}|b|\n|-|-|")]
    tab = open_tab(open_profile(viewport={"width": 320, "height": 640}, is_mobile=True, has_touch=True))
    send(tab, wide)
    expect_thread(tab)  # Enter only starts a new line
    button(tab, "Send").tap()
    last_answer(tab)
    for selector in ["body", "#scroller"]:
        assert tab.locator(selector).evaluate("element => element.scrollWidth") <= 320

    expect(tab.get_by_role("navigation")).to_be_hidden()
    button(tab, "Conversations").tap()
    tab.get_by_role("link", name="New chat").tap()
    expect(tab.get_by_role("navigation")).to_be_hidden()
    expect_thread(tab)


def test_with_several_models_one_can_be_chosen(open_profile):
    with serving(ScriptedCatalog()) as http:
        tab = open_tab(open_profile(str(http.base_url)))
        tab.get_by_role("combobox", name="Model").select_option("c")
        ask(tab, "1")
        ask(tab, "2")
        expect_thread(tab, "1", "c", "2", "c")
