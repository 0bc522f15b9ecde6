"""The page at /, in Chromium."""

import os
import re
import shutil
from contextlib import contextmanager

import httpx
import pytest

from completions import SMALL_CACHE
from program import serve
from scripted_model import save_scripted_model
from text_model import LONG_CONTEXT, with_tokenizer

pytest.importorskip("selenium")
from selenium.webdriver import ActionChains, Chrome, ChromeOptions, ChromeService, Keys
from selenium.webdriver.support.ui import Select, WebDriverWait

HOSTILE = '<img src=x onerror="document.title=1"><script>document.title=1</script>[a](javascript:document.title=1)'
MARKDOWN = f"""## Title
Some **bold, *nested* text**, `a<b`, snake_case_name, 2 * 3 * 4 and [a link](https://example.com/a_(b)).

3. three
   - inner
4. four

> {HOSTILE}

| a | b |
|---|--:|
| ![picture](https://example.com/x.png) | ~~2~~ |

```python
print("**<b>**")

```"""


class Page:
    def __init__(self, browser):
        self.browser = browser

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def one(self, selector):
        return self.until(lambda: self.all(selector))[-1]

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((node) => node.textContent)"
        return self.browser.execute_script(script, selector)

    def until(self, condition):
        return WebDriverWait(self.browser, 30, poll_frequency=0.05).until(lambda _: condition())

    def ask(self, text):
        self.one("#prompt").send_keys(text, Keys.ENTER)

    def answer(self):
        return self.one('.reply[aria-busy="false"]:last-child')

    def set(self, **fields):
        self.one("#show-settings").click()
        for name, value in fields.items():
            field = self.one(f"[name={name}]")
            if value is True:
                field.click()
            elif field.tag_name == "select":
                Select(field).select_by_value(value)
            else:
                field.send_keys(str(value))
        self.one("#show-settings").click()


@pytest.fixture(scope="module")
def browser():
    driver = shutil.which("chromedriver")
    if driver is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("no chromedriver; install chromium-driver")
    options = ChromeOptions()
    offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    for flag in ["--headless", "--no-sandbox", "--disable-dev-shm-usage", "--no-proxy-server", offline]:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    with Chrome(options, ChromeService(driver)) as chrome:
        yield chrome


@contextmanager
def visit(browser, address):
    """Any script error or breach of the page's policy fails the test."""
    browser.get(address)
    try:
        yield Page(browser)
    finally:
        browser.execute_script("onpagehide = null; localStorage.clear(); sessionStorage.clear()")
        browser.get("about:blank")
    assert [entry for entry in browser.get_log("browser") if entry["source"] != "network"] == []


@contextmanager
def reciting(folder, script, *flags):
    save_scripted_model(folder, "json", always=script)
    with serve(folder, "--served-model-name", "<b>tiny</b>", *SMALL_CACHE, *flags) as address:
        yield address


@pytest.fixture(scope="module")
def recital(tmp_path_factory):
    with reciting(tmp_path_factory.mktemp("recital"), f"<think>\nA *plan* 🙂\n</think>\n\n{MARKDOWN}") as address:
        yield address


@pytest.fixture
def page(browser, recital):
    with visit(browser, recital) as page:
        yield page


def test_the_policy_allows_nothing_from_elsewhere(recital):
    response = httpx.get(recital)
    assert response.headers["content-type"] == "text/html; charset=utf-8"
    assert response.headers["content-security-policy"].startswith("default-src 'none';")
    assert not re.search(r"unsafe|\*|http|data:", response.headers["content-security-policy"])


def test_markdown_is_rendered_and_html_stays_text(page):
    page.ask(HOSTILE)
    page.answer()
    expected = {
        "h2": ["Title"],
        "strong": ["bold, nested text"],
        "em": ["nested"],
        "p > code": ["a<b"],
        'ol[start="3"] > li > p': ["three", "four"],
        "ol ul > li": ["inner"],
        "blockquote": [HOSTILE],
        'a[href^="https://example.com/"]': ["a link", "picture"],
        "td.right > del": ["2"],
        "pre": ['print("**<b>**")\n'],
    }
    assert {selector: page.texts(f".answer {selector}") for selector in expected} == expected
    assert "snake_case_name, 2 * 3 * 4 and a link." in page.texts(".answer")[0]
    assert page.texts(".question") == [HOSTILE]
    assert not page.all('#messages :is(img, script, [href^="javascript"]), b')
    page.until(lambda: page.browser.title == "<b>tiny</b> · isobit")


def test_reasoning_is_folded(page):
    page.ask("Hi")
    assert "plan" not in page.answer().text
    page.one("summary").click()
    assert page.one("details em").text == "plan"


def test_tokens_show_their_probabilities(page):
    page.set(probabilities=True)
    page.ask("Hi")
    page.answer()
    assert "".join(page.texts("p > .token")).replace("↵", "").startswith("<think>\nA *plan* 🙂\n</think>\n\n## Title")
    ActionChains(page.browser).move_to_element(page.all("p > .shade0")[0]).perform()
    assert page.one("#alternatives .chosen span").text == "100.0%"
    assert len(page.all("#alternatives div")) == 5
    page.one("button.view").click()
    assert page.one(".answer h2").is_displayed()


def test_settings_and_the_conversation_are_sent_and_survive_a_reload(page, recital):
    page.set(system="Be brief.", max_tokens=3, thinking="off")
    page.ask("One")
    assert "3 tokens" in page.answer().text
    page.browser.refresh()
    page.ask("Two")
    page.until(lambda: len(page.all(".reply")) == 2)
    footer = page.answer().text
    assert "reached the token limit" in footer

    turns = zip(
        ["system", "user", "assistant", "user"], ["Be brief.", "One", page.texts(".answer")[0], "Two"], strict=True
    )
    messages = [{"role": role, "content": content} for role, content in turns]
    request = {"messages": messages, "chat_template_kwargs": {"enable_thinking": False}}
    assert f"prompt {httpx.post(f'{recital}/tokenize', json=request).json()['count']}" in footer
    page.one("#new-chat").click()
    assert page.one("#welcome").is_displayed()


def test_a_refusal_is_shown_and_can_be_retried(page):
    page.set(top_p=0)
    page.ask("Hi")
    assert "top_p" in page.answer().text
    page.set(top_p=".5")
    page.one(".retry").click()
    page.one(".answer h2")
    assert page.texts(".error") == [""]


def test_nothing_overflows_a_narrow_screen(page):
    size = {"width": 340, "height": 640, "deviceScaleFactor": 1, "mobile": False}
    page.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    page.ask("x" * 80)
    page.answer()
    excess = "return [document.body, document.getElementById('scroller')].map((it) => it.scrollWidth - it.clientWidth)"
    assert page.browser.execute_script(excess) == [0, 0]
    page.browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_the_page_asks_for_the_api_key(browser, tmp_path):
    with reciting(tmp_path, "Welcome.", "--api-key", "secret") as address, visit(browser, address) as page:
        page.one("dialog[open] input").send_keys("wrong", Keys.ENTER)
        page.until(lambda: "refused" in page.one("#key-note").text)
        page.one("dialog[open] input").send_keys("secret", Keys.ENTER)
        page.browser.refresh()
        page.ask("Hi")
        assert "Welcome." in page.answer().text


def test_load_is_live_and_stop_aborts_the_request(browser, tiny_model, tmp_path):
    folder = with_tokenizer(tiny_model("qwen3"), tmp_path)
    with serve(folder, "--device", "cpu", "--threads", 1, *LONG_CONTEXT) as address, visit(browser, address) as page:
        page.set(temperature=0)
        page.ask("Hi")
        page.until(lambda: page.one("#activity").text == "1 running" and "tokens/s" in page.one("#speed").text)
        page.until(lambda: page.one("#cache-bar").get_property("value") > 0)
        page.one("#stop").click()
        assert "stopped" in page.answer().text
        page.until(lambda: page.one("#activity").text == "Idle")
