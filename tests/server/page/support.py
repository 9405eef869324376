from playwright.sync_api import expect

expect.set_options(timeout=120_000)


def box(page):
    return page.get_by_role("textbox", name="Message", exact=True)


def button(where, name):
    return where.get_by_role("button", name=name, exact=True)


def ask(page, text):
    box(page).fill(text)
    box(page).press("Enter")


def wait_for_the_end(page):
    expect(button(page, "Stop")).to_be_disabled()


def talk(page, front, question, answer):
    front.reply(answer)
    ask(page, question)
    wait_for_the_end(page)


def texts(page):
    """Of the messages that are shown."""
    return page.locator("article > .plain, article > .markdown")


def figure(page, label):
    return page.locator(f"dt:text-is('{label}') + dd")
