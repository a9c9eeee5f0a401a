"""The status page, in a real browser against a real server."""

import base64
import hashlib
import re
from importlib.resources import files

import pytest

from support.pictures import red_circle
from support.replies import chat
from support.server import wait_for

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
    locked_page.wait_for("#state", "ready")
    return locked_page


def test_the_policy_allows_the_one_script_and_nothing_from_elsewhere():
    html = files("selfright.gateway").joinpath("status.html").read_text("utf-8")
    [script] = re.findall(r"<script[^>]*>(.*?)</script>", html, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = re.search(r'Content-Security-Policy" content="(.*?)"', html)[1]
    assert f"default-src 'none'; script-src 'sha256-{digest}';" in policy
    assert re.findall(r"https?://[^'\"]*", html) == ["http://www.w3.org/2000/svg"]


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
    (tmp_path / "broken.png").write_text("not a picture")
    page.type("#length", "5")
    text_tokens = server.answer(chat("Describe this image.", max_tokens=1))["usage"]["prompt_tokens"]
    before = server.status["totals"]

    def send(name):
        page["#file"].send_keys(str(tmp_path / name))
        wait_for(page["#attachment"].is_displayed, "the preview")
        page["#send"].click()

    send("circle.png")
    page.wait_for("#turns .faint", r"\d tokens? in")
    after = server.status["totals"]
    assert after["prompt_tokens"] - before["prompt_tokens"] > text_tokens + 4
    assert page["#turns img"].get_property("naturalWidth") == 256
    page.wait_for("#generated", f"^{after['generation_tokens']:,} in all")
    page.wait_for("#peak", "peak [1-9]")
    send("broken.png")
    page.wait_for("#turns .error", "image")
    page.wait_for("#refusals", "invalid_image1")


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
