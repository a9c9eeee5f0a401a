"""The status page, in a real browser against a real server."""

import re
from importlib.resources import files

import pytest
from selenium.webdriver import ActionChains

from support.checkpoints import checkpoint
from support.pictures import red_circle
from support.replies import chat
from support.server import Server, wait_for

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'


class Page:
    def __init__(self, browser):
        self.browser = browser

    def __getitem__(self, selector):
        return self.browser.find_element("css selector", selector)

    def text(self, selector):
        """Read in one step, since the page replaces its nodes."""
        return self.run("return document.querySelector(arguments[0])?.textContent ?? ''", selector)

    def run(self, script, *arguments):
        return self.browser.execute_script(script, *arguments)

    def type(self, selector, text):
        self[selector].clear()
        self[selector].send_keys(text)

    def wait_for(self, selector, pattern):
        return wait_for(lambda: re.search(pattern, self.text(selector)), f"{selector} to show {pattern}")

    def count(self, selector):
        return self.run("return document.querySelectorAll(arguments[0]).length", selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(node => node.textContent)"
        return self.run(script, selector)

    @property
    def draft(self):
        return self["#prompt"].get_property("value")

    def attach(self, path):
        self["#file"].send_keys(str(path))
        wait_for(self["#attachment"].is_displayed, "the preview")

    def ask(self, text):
        self.type("#prompt", text + "\n")
        self.wait_until_idle()

    def wait_until_idle(self):
        wait_for(self["#send"].is_enabled, "the reply to end")

    def stop(self):
        self["#stop"].click()
        self.wait_until_idle()

    def spy(self):
        """Keeps each call that the page makes from now on."""
        self.run(
            """const real = window.fetch;
            window.calls = [];
            window.fetch = (route, options) => (calls.push([route, options.body]), real(route, options));"""
        )

    def rewrite_requests(self, **fields):
        """Adds fields that the page has no control for, since a random model stops when it likes."""
        self.run(
            """const real = window.unchanged ??= window.fetch, [fields] = arguments;
            window.fetch = (route, options) => route.startsWith("v1/")
              ? real(route, {...options, body: JSON.stringify({...JSON.parse(options.body), ...fields})})
              : real(route, options);""",
            fields,
        )

    def bodies_sent_to(self, route):
        script = "return calls.filter(call => call[0] === arguments[0]).map(call => JSON.parse(call[1] ?? 0))"
        return self.run(script, route)

    def wait_for_polls(self, number):
        goal = len(self.bodies_sent_to("status")) + number
        wait_for(lambda: len(self.bodies_sent_to("status")) >= goal, "the page to poll")

    def unlock(self, key):
        wait_for(self["#key"].is_displayed, "the page to ask for a key")
        self.type("#key", key + "\n")

    def emulate(self, width=1100, scheme="light"):
        screen = {"width": width, "height": 1400, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})


@pytest.fixture
def locked_page(browser, server):
    page = Page(browser)
    page.emulate()
    browser.get(server.url)
    yield page
    page.run("sessionStorage.clear()")
    browser.get("about:blank")
    # A refusal is logged as a network error. Anything else is a bug or a breach of the page's policy.
    assert [entry for entry in browser.get_log("browser") if entry["source"] != "network"] == []


@pytest.fixture
def page(locked_page, server):
    locked_page.unlock(server.key)
    wait_for(locked_page["#main"].is_displayed, "the page to open")
    locked_page.wait_for("#state", "ready")
    locked_page.spy()
    return locked_page


def start_a_long_reply(page):
    page.type("#length", "4000")
    page.rewrite_requests(min_tokens=4000)
    page.type("#prompt", "Tell a tale.\n")
    page.wait_for("#turns li:last-child .reply", r"\S")


def test_an_embedding_model_has_no_chat_and_shows_the_tokens_that_it_reads(browser):
    with Server(checkpoint("llama"), "--runner", "pooling") as server:
        page = Page(browser)
        server.post("/v1/embeddings", {"input": [5, 6, 7]}).raise_for_status()
        browser.get(server.url)
        page.wait_for("#generated", "^3 in all")
        assert "64 numbers" in page["#embeddings"].text
        assert not page["#chat"].is_displayed()
        browser.get("about:blank")


def test_the_policy_allows_nothing_inline_and_nothing_from_elsewhere():
    folder = files("selfright.gateway.status") / "static"
    sources = "".join(file.read_text("utf-8") for file in folder.iterdir())
    policy = re.search(r'Content-Security-Policy" content="(.*?)"', sources)[1]
    assert policy.startswith("default-src 'none'; script-src 'self'; style-src 'self';")
    assert re.findall(r"https?://[^'\"]*", sources) == ["http://www.w3.org/2000/svg"]


def test_a_locked_page_watches_the_server_and_is_not_refused(locked_page, server, no_restarts):
    page, refusals = locked_page, server.status["refusals"]
    page.browser.refresh()
    wait_for(page["#key"].is_displayed, "the page to ask for a key")
    page.wait_for("#state", "ready")
    with no_restarts():
        server.kill_engine()
        page.wait_for("#state", "recovering|unavailable")
    page.wait_for("#state", "ready")
    assert server.status["refusals"] == refusals


def test_it_shows_nothing_without_the_right_key(locked_page, server):
    page = locked_page
    page.unlock("wrong-é")
    page.wait_for("#key-error", "refused")
    assert not page["#main"].is_displayed()
    assert page.text("#model") == ""
    page.unlock(server.key)
    page.wait_for("#refusals", r"invalid_api_key\d+")
    assert server.key not in page.browser.current_url + page.browser.page_source
    page.browser.refresh()
    page.wait_for("#engines", f"Engine 0ready.*pid {server.engine_pids()[0]}")


def test_an_image_reaches_the_model_and_a_bad_one_gets_its_reason(page, server, tmp_path):
    red_circle().save(tmp_path / "circle.png")
    red_circle().save(tmp_path / "circle.ico")  # which a browser reads and the server does not
    page.type("#length", "5")
    text_tokens = server.answer(chat("Describe this image.", max_tokens=1))["usage"]["prompt_tokens"]
    before = server.status["totals"]

    page.attach(tmp_path / "circle.png")
    page["#send"].click()
    page.wait_for("#turns .faint", r"\d tokens? in")
    after = server.status["totals"]
    assert after["prompt_tokens"] - before["prompt_tokens"] > text_tokens + 4
    assert page["#turns img"].get_property("naturalWidth") == 256
    page.wait_for("#generated", f"^{after['generation_tokens']:,} in all")
    page.wait_for("#peak", "peak [1-9]")
    page.attach(tmp_path / "circle.ico")
    page.ask("What is this?")
    page.wait_for("#turns .error", "image")
    page.wait_for("#refusals", "invalid_image1")
    assert page.draft == "What is this?"
    assert page["#attachment"].is_displayed()


def test_a_file_is_judged_by_its_bytes_as_soon_as_it_is_chosen(page, tmp_path):
    red_circle().save(tmp_path / "whole.png")
    others = {
        "notes.txt": b"not a picture",
        "notes.png": b"not a picture",
        "empty.jpg": b"",
        "stump.png": (tmp_path / "whole.png").read_bytes()[:20],
        "drawing.svg": b'<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9"/>',
    }
    for name, content in others.items():
        (tmp_path / name).write_bytes(content)
        page["#file"].send_keys(str(tmp_path / name))
        page.wait_for("#ask-error", f"{name} is not a picture")
        assert not page["#attachment"].is_displayed()
    for name, format_name in (("misnamed.txt", "PNG"), ("scan.tiff", "TIFF")):
        red_circle().save(tmp_path / name, format_name)
        page.attach(tmp_path / name)
        assert page.text("#ask-error") == ""
        page["#detach"].click()


def test_the_crash_button_pauses_a_reply_which_then_goes_on(page, server, no_restarts):
    def halves():
        return page.run(
            """const nodes = [...document.querySelector(".reply").childNodes];
            const at = nodes.findIndex(node => node.tagName === "MARK");
            const textOf = half => half.map(node => node.data).join("");
            return [textOf(nodes.slice(0, at)), textOf(nodes.slice(at + 1))];"""
        )

    page.type("#length", "4000")
    page.type("#prompt", "Tell a tale.")
    with no_restarts():
        page["#crash"].click()
        page.wait_for("mark", "engine down")
        page.wait_for("#incidents li", "illegal address.*is recovering · 1 request aboard")
        page.wait_for("#state", "recovering|unavailable")
        before, after = halves()
        assert before
        assert not after
    page.wait_for("mark", r"paused \d")
    wait_for(lambda: len(halves()[1]) > 30, "the reply to go on")
    page["#stop"].click()
    page.wait_for("#incidents li", r"replaced in \d")
    page.wait_for("#state", "ready")
    assert halves()[0] == before
    assert page["#fault-lines"].get_attribute("d")

    shown, undisturbed = before + halves()[1][:30], ""
    seed = int(page.wait_for("#turns .faint", r"seed (\d+) · stopped")[1])
    for event in server.stream(chat("Tell a tale.", seed=seed, max_tokens=4000, min_tokens=2000)):
        undisturbed = (undisturbed + event["choices"][0]["delta"].get("content", "")).lstrip()
        if len(undisturbed) >= len(shown):
            break
    assert undisturbed.startswith(shown)


def test_clicks_during_a_hang_arm_one_fault(page, server):
    num_faults = server.status["totals"]["faults"]
    page.type("#length", "4000")
    page["#fault option[value=hang]"].click()
    with server.frozen():
        page["#crash"].click()
        assert "will strike once the reply is under way" in page.text("#drill-note")
        assert not page["#crash"].is_enabled()
    page.wait_for("#drill-note", r"hang is armed.*600 s \(--hang-timeout\)")

    def is_silent():
        before = page.text(".reply")
        page["#crash"].click()
        page.wait_for_polls(3)
        return page.text(".reply") == before

    wait_for(is_silent, "the hang")
    server.kill_engine()  # in place of the watchdog, which this server gives ten minutes
    page.wait_for("#drill-note", "The fault struck, as the mark")
    assert len(page.bodies_sent_to("admin/faults")) == 1
    assert server.status["totals"]["faults"] == num_faults + 1


def test_no_number_of_clicks_gets_the_prompt_quarantined(page, server):
    page.type("#length", "8000")
    page.run("window.clicker = setInterval(() => document.getElementById('crash').click())")
    wait_for(lambda: page.count("mark") >= 10 or page.count("#turns .error"), "ten faults")
    page.run("clearInterval(clicker)")
    assert page.text("#turns .error") == ""
    assert server.status["quarantined"] == []
    assert all(re.match(r"engine (fault|down)", mark) for mark in page.texts("mark"))


def test_no_fault_outlives_the_reply(page, server):
    before = server.status
    page.type("#length", "4000")
    with server.frozen():
        page["#crash"].click()
        page.stop()
    assert page.bodies_sent_to("admin/faults") == []

    start_a_long_reply(page)
    with server.frozen():
        page["#crash"].click()
        page.wait_for("#drill-note", "is armed")
        page.wait_for_polls(2)
        page.stop()
        wait_for(lambda: not server.status["load"]["slots_taken"], "the request to end")
    assert "none is left armed" in page.text("#drill-note")
    server.answer(chat("Another caller.", max_tokens=8))
    assert server.status["totals"]["faults"] == before["totals"]["faults"]
    assert server.status["refusals"] == before["refusals"]


def test_leaving_the_page_ends_its_reply(page, server):
    with server.frozen():
        page.type("#prompt", "Hello.\n")
        wait_for(lambda: server.status["load"]["slots_taken"], "the request to arrive")
        page.browser.get(f"{server.url}/health/live")
        wait_for(lambda: not server.status["load"]["slots_taken"], "the request to end")


def test_faults_in_one_pause_share_one_mark(page, server):
    start_a_long_reply(page)
    with server.frozen():
        server.inject("abort")  # it stays armed, and ends the next engine's first step
        server.kill_engine()
    page.wait_for("mark", r"2 engine faults · paused \d")
    assert page.count("mark") == 1


def test_a_wait_for_the_first_token_is_not_put_down_to_a_fault(page, server):
    page.type("#length", "4")
    with server.frozen():
        page.type("#prompt", "Hello.\n")
        page.wait_for_polls(8)
        server.kill_engine()
    page.wait_until_idle()
    page.wait_for_polls(2)
    shown_s = float(page.wait_for("mark", r"^engine fault · recovery took ([\d.]+) s")[1])
    assert shown_s <= server.status["incidents"][-1]["recovery_seconds"] * 1.05 + 0.01  # it is rounded


def test_every_turn_stays_and_is_sent(page):
    page.type("#length", "4")
    page.rewrite_requests(min_tokens=4)
    questions = [f"Q{number}" for number in range(10)]
    for question in questions:
        page.ask(question)
    assert page.texts(".question") == questions
    bodies = page.bodies_sent_to("v1/chat/completions")
    assert [message["content"] for message in bodies[-1]["messages"][::2]] == questions
    # Faults are held against identical requests, so no two of the page's may be identical.
    assert len({body["seed"] for body in bodies}) == len(questions)


def test_a_chat_that_outgrows_the_context_keeps_the_message_and_names_the_way_out(page):
    page.type("#length", "4")
    page.rewrite_requests(min_tokens=4)
    page.ask("Hello.")
    essay = "word 1 " * 20_000 + "end"
    page.run("document.getElementById('prompt').value = arguments[0]", essay)
    page["#send"].click()
    page.wait_for("#turns li:last-child", "Clear starts a new chat.*back in the box")
    page["#clear"].click()
    assert page.draft == essay


def test_what_is_typed_during_a_reply_is_kept(page, server):
    with server.frozen():
        page.type("#prompt", "First.\n")
        page.type("#prompt", "Second.\n")
        assert "Not sent yet" in page.text("#ask-error")
        page.stop()
    assert page.draft == "First.\nSecond."


def test_a_double_click_on_send_asks_once_and_stops_nothing(page, server):
    page.type("#length", "4")
    with server.frozen():
        ActionChains(page.browser).double_click(page["#send"]).perform()
    page.wait_until_idle()
    assert re.fullmatch(r"\d tokens? in .* seed \d+", page.text("#turns .faint"))
    assert page.count(".question") == 1


def test_a_reply_says_whether_its_limit_cut_it(page):
    page.type("#length", "3")
    page.rewrite_requests(min_tokens=3)
    page.ask("Hello.")
    assert page.text("#turns .warning") == "Cut off at 3 tokens. Raise Max tokens for a longer reply."
    page["#clear"].click()
    page.type("#length", "50")
    page.rewrite_requests(min_tokens=0, structured_outputs={"choice": ["yes"]})
    page.ask("Hello.")
    assert page.text(".reply") == "yes"
    assert page.count("#turns .warning") == 0


def test_a_server_that_stops_is_reported_in_plain_words_in_the_chat(locked_page):
    page = locked_page
    with Server(checkpoint("llama")) as keyless:
        page.browser.get(keyless.url)
        wait_for(page["#main"].is_displayed, "the page to open without a key")
        start_a_long_reply(page)
        with keyless.frozen():
            keyless.process.kill()
    page.wait_for("#turns .error", "^The connection to the server ended before the reply did.$")
    assert page.text(".reply")
    page.ask("Are you there?")
    assert page.text("#turns li:last-child .error") == "The server does not answer."
    assert page.draft == "Are you there?"
    page.wait_for("#state", "unreachable")


def test_text_stays_text(page, server):
    # No random model writes markup, and no fault has it for a cause, so these answers are made up.
    page.run(
        """const [text] = arguments, real = window.fetch;
        const events = [{choices: [{delta: {content: text}}]}, {error: {message: text}}];
        const trouble = {kind: "nan", cause: text, request_id: text, requests: [text], last_output: [text],
                         time: 0, expires_at: 0, engine: 0, num_requests: 1, recovery_seconds: 1};
        const troubles = {incidents: [trouble], quarantined: [trouble]};
        window.fetch = async (route, options) => route === "status"
          ? Response.json({...await (await real(route, options)).json(), ...troubles})
          : new Response(events.map(event => `data: ${JSON.stringify(event)}\\n\\n`).join(""));""",
        MARKUP,
    )
    page.type("#prompt", MARKUP + "\n")
    for selector in (".question", ".reply", "#turns .error", "#incidents p.faint", "pre", "#quarantined"):
        page.wait_for(selector, re.escape(MARKUP))
    assert page.text("#model") == server.status["model"]
    assert page.run("return [...document.images].map(image => image.id)") == ["preview"]


def test_it_says_when_the_server_is_gone_and_when_it_is_back(page):
    page.run("window.real = fetch; window.fetch = () => Promise.reject(new TypeError())")
    page.wait_for("#state", "unreachable")
    assert page["#notice"].is_displayed()
    page.run("window.fetch = window.real")
    page.wait_for("#state", "ready")
    assert not page["#notice"].is_displayed()


def test_it_fits_a_narrow_screen(page):
    page.emulate(width=320)
    page.type("#length", "2")
    page.type("#prompt", "x" * 90 + "\n")
    page.wait_for("#turns .faint", "tokens? in")
    too_wide = page.run(
        """return [...document.querySelectorAll("body *")]
             .filter(node => node.getBoundingClientRect().right > 320).map(node => node.outerHTML)"""
    )
    assert too_wide == []


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_is_legible_in_light_and_dark(page, scheme):
    def luminance(selector, css_property):
        channels = [
            int(n) / 255 for n in re.findall(r"\d+", page[selector].value_of_css_property(css_property))
        ]
        linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]

    page.emulate(scheme=scheme)
    card = luminance("#load", "background-color")
    assert (card > 0.5) == (scheme == "light")
    for selector in ("#rate", "#generated", "#state", "#crash", "#ask-error"):
        darker, lighter = sorted([card, luminance(selector, "color")])
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5, selector  # WCAG's ratio for text
