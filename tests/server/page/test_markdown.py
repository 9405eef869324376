from playwright.sync_api import expect

from tests.server.page.front import DONE, chunk
from tests.server.page.support import ask, button, talk, texts, wait_for_the_end

CODE = 'def f(x):\n    return "<b>" * x'
REPLY = f"# Title\n\n3. **bold** and `code`\n\n| a | b |\n|---|--:|\n| 1 | 2 |\n\n```python\n{CODE}\n```\n\nThe end."

# Every address is the test's own proxy, so that a failure reaches nothing else.
RAW_HTML = [
    "<script>window.ran = true</script>",
    '<img src="HOME/leak" onerror="window.ran = true">',
    '<svg onload="window.ran = true"><style>@import "HOME/leak"</style></svg>',
    '<iframe src="HOME/leak"></iframe><meta http-equiv="refresh" content="0;HOME/leak">',
    '<a href="javascript:window.ran = true">click</a>',
]
TRICKS = [
    "![a picture](HOME/leak)",
    '!["><img src=x>](HOME/leak"onerror="window.ran=true)',
    "[one](javascript:window.ran=true) [two](JaVa&#x53;cript:window.ran=true) [three](data:text/html,x)",
    "[a path of ours](/leak) ![inline](data:image/png;base64,AAAA)",
    '```"><img src=x>\n</code></pre><img src=x>\n```',
    "```html\n<img src=x onerror=window.ran=true>\n```",
]


def clipboard(page):
    return page.evaluate("navigator.clipboard.readText()")


def test_markdown_is_rendered_as_it_streams_and_code_is_copied(page, front):
    ask(page, "**as typed**")
    cut = REPLY.index("return")
    front.send(chunk({"content": REPLY[:cut]}))
    expect(page.locator("pre .hljs-keyword")).to_have_text(["def"])
    page.locator("article h1").select_text()
    front.send(chunk({"content": REPLY[cut:]}, "stop"), DONE)
    wait_for_the_end(page)
    assert page.evaluate("getSelection().toString()") == "Title"
    expect(texts(page).first).to_have_text("**as typed**")
    expect(page.locator("article ol[start='3'] strong")).to_have_text("bold")
    expect(page.locator("article td[align=right]")).to_have_text("2")

    button(page, "Copy code").click()
    expect(button(page, "Copy code")).to_have_text("Copied")
    assert clipboard(page) == CODE
    # As over plain HTTP from another machine.
    page.evaluate("Object.defineProperty(navigator, 'clipboard', {value: undefined, configurable: true})")
    button(page, "Copy message").last.click()
    page.evaluate("delete navigator.clipboard")
    assert clipboard(page) == REPLY


def test_hostile_markdown_stays_text_and_loads_nothing(page, front):
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    hostile = "\n\n".join(RAW_HTML + TRICKS).replace("HOME/", front.url)
    talk(page, front, hostile, hostile)
    page.reload()
    expect(texts(page)).to_have_count(2)
    for line in RAW_HTML:
        expect(texts(page).last).to_contain_text(line.replace("HOME/", front.url))
    tags = page.eval_on_selector_all(".markdown *, .plain *, #chat-list a *", "all => all.map(each => each.localName)")
    assert set(tags) == {"div", "p", "a", "figure", "figcaption", "span", "button", "pre", "code"}
    links = page.eval_on_selector_all(".markdown a[href]", "all => all.map(each => [each.href, each.rel])")
    assert links and all(href.startswith(f"{front.url}leak") and "noreferrer" in rel for href, rel in links)
    assert page.evaluate("window.ran") is None
    assert [url for url in fetched if "leak" in url or url.endswith("/x")] == []
