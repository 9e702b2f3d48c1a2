"""People who have no certificate, and sign in through an OpenID provider."""

import re
import time
from contextlib import ExitStack
from urllib.parse import parse_qs, urlsplit

import pytest
from playwright.sync_api import expect

from audits import assert_fits_phones
from harness import PATIENCE_SECONDS
from secured import NODE, SecuredFleet, User

ACCOUNTS = {
    "a-admin": ["a-admins", "staff"],
    "a-viewer": ["a-viewers", "staff"],
    "outsider": ["staff"],
}
SESSION = "__Host-weir"
LINE = re.compile(r"^M[\d. ]+L[\d. ]+")


def copy(name, **settings):
    source = {"path": "readings.jsonl", "rate": 20, "loop": True}
    return {
        "name": name,
        "operators": [
            {"name": "in", "kind": "file-source", "pin": NODE, "config": source},
            {"name": "out", "kind": "file-sink", "pin": NODE, "config": {"path": f"{name}.jsonl"}},
        ],
        "streams": [{"from": "in", "to": "out"}],
        **settings,
    }


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """The team `a` runs `orders`, and the team `b` runs `billing`."""
    with ExitStack() as stack:
        fleet = SecuredFleet(tmp_path_factory.mktemp("secured"), stack, ACCOUNTS)
        for team in ("a", "b"):
            (fleet.files / "teams" / team).mkdir(parents=True)
            (fleet.files / "teams" / team / "readings.jsonl").write_text('{"level": 1}\n')
        fleet.admin.run("group", "grant", "a-admins", "--role", "admin", "--team", "a")
        fleet.admin.run("group", "grant", "a-viewers", "--role", "viewer", "--team", "a")
        deadline = time.monotonic() + PATIENCE_SECONDS
        while [node["state"] for node in fleet.admin.run("node", "list")["nodes"]] != ["ready"]:
            assert time.monotonic() < deadline
            time.sleep(0.2)
        fleet.admin.apply(copy("orders", team="a"))
        fleet.admin.apply(copy("billing", team="b"))
        yield fleet


@pytest.fixture
def open_page(browser):
    """Opens a page in a browser profile of its own, which fails the test if a script does."""
    errors = []
    with ExitStack() as stack:

        def open_one(**options):
            # Chromium takes an authority only from the user's own certificate store.
            context = browser.new_context(
                ignore_https_errors=True, viewport={"width": 1600, "height": 1000}, **options
            )
            stack.callback(context.close)
            context.set_default_timeout(PATIENCE_SECONDS * 1000)
            context.on("weberror", lambda error: errors.append(str(error.error)))
            return context.new_page()

        yield open_one
    assert errors == []


@pytest.fixture
def page(open_page):
    return open_page()


def sign_in(page, fleet, account, address=None):
    """Returns the answer that the browser ends at."""
    page.goto(address or fleet.dashboard)
    assert page.url.startswith(f"{fleet.issuer}/")
    page.get_by_label("Account").fill(account)
    with page.expect_navigation() as arrival:
        page.get_by_role("button", name="Continue").click()
    return arrival.value


def sessions(page):
    return [cookie for cookie in page.context.cookies() if cookie["name"] == SESSION]


def status_of(page, fleet, path):
    return page.goto(f"{fleet.dashboard}{path}").status


def log_in(page, fleet, user, account):
    """Takes `weir login` through the browser, and returns its exit code and what it printed."""
    login = user.start("login", "--no-browser", "--tls-ca", str(fleet.authority))
    try:
        sign_in(page, fleet, account, login.printed(r"https://\S+(?=\n)"))
        expect(page.locator("body")).to_contain_text("Go back to the terminal")
        return login.process.wait(PATIENCE_SECONDS), login.log.read_text()
    finally:
        login.stop()


def test_a_viewer_signs_in_sees_only_its_team_and_signs_out(page, fleet):
    failures = []
    page.on("response", lambda answer: answer.status >= 400 and failures.append(answer.url))
    sign_in(page, fleet, "a-viewer")

    expect(page.locator("#identity strong")).to_have_text("a-viewer@example.com")
    expect(page.locator("#summary h2")).to_have_text("orders")
    expect(page.locator("#summary .team")).to_have_text("team a")
    expect(page.locator("#latency .line")).to_have_attribute("d", LINE)
    page.get_by_role("button", name="Pipeline").click()
    expect(page.get_by_role("option")).to_have_text([re.compile("^orders")])
    page.keyboard.press("Escape")

    page.get_by_role("button", name="All", exact=True).click()
    page.locator(".entry").first.click()
    expect(page.locator("#decision .references")).to_be_visible()
    # A limited role may not read a decision's inputs.
    expect(page.locator("#decision .references")).not_to_contain_text("weir replay")
    page.get_by_role("button", name="7 days").click()
    expect(page.locator("#chart-period")).to_contain_text("each 1 h")
    page.goto(f"{fleet.dashboard}#view=savings")
    expect(page.locator("#savings")).to_contain_text("orders")
    expect(page.locator("body")).not_to_contain_text("billing")
    assert failures == []
    assert_fits_phones(page)

    page.goto(f"{fleet.dashboard}#pipeline=billing")
    expect(page.locator("#summary")).to_contain_text("No pipeline is called billing")
    expect(page.locator(".entry")).to_have_count(0)
    expect(page.get_by_role("alert")).to_be_empty()

    [session] = sessions(page)
    assert session["httpOnly"] and session["secure"]
    page.get_by_role("link", name="Sign out").click()
    expect(page.locator("body")).to_contain_text("You are signed out")
    assert sessions(page) == []
    assert status_of(page, fleet, "api/GetStatus") in (401, 403)
    # A copy of the cookie is of no use either.
    page.context.add_cookies([session])
    assert status_of(page, fleet, "api/GetStatus") in (401, 403)


def test_the_page_says_that_a_sign_in_has_ended_and_leads_to_the_next(page, fleet):
    sign_in(page, fleet, "a-viewer")
    expect(page.locator("#summary h2")).to_have_text("orders")

    fleet.admin.run("token", "revoke", "a-viewer@example.com")
    alert = page.get_by_role("alert")
    expect(alert).to_contain_text("Your sign-in has ended")
    expect(page.locator("#identity")).to_be_empty()

    # The provider still knows the browser, and asks for nothing.
    alert.get_by_role("link", name="Sign in again").click()
    expect(page.locator("#identity strong")).to_have_text("a-viewer@example.com")
    expect(alert).to_be_empty()


@pytest.mark.parametrize(
    ("account", "status", "reason"),
    [
        ("outsider", 403, r"outsider@example.com is in no group that has a role here.*staff"),
        ("unknown", 401, r"the provider refused: access_denied there is no such account"),
    ],
)
def test_who_may_not_sign_in_is_told_why(page, fleet, account, status, reason):
    assert sign_in(page, fleet, account).status == status
    expect(page.locator("body")).to_contain_text(re.compile(reason))
    assert sessions(page) == []
    assert status_of(page, fleet, "api/GetStatus") in (401, 403)


def test_a_callback_is_refused_in_a_browser_that_did_not_begin_it(open_page, fleet):
    # The first browser gets a good code, which it cannot spend without its cookie.
    first, second = open_page(), open_page()
    first.goto(fleet.dashboard)
    [verifier] = [own for own in first.context.cookies() if own["name"] == f"{SESSION}-verifier"]
    first.context.clear_cookies(name=verifier["name"])
    callback = sign_in(first, fleet, "a-admin", first.url).url
    assert {"code", "state"} <= parse_qs(urlsplit(callback).query).keys()

    # The second has begun no sign-in at first, and then one with another state.
    for _ in range(2):
        assert second.goto(callback).status == 401
        expect(second.locator("body")).to_contain_text("this sign-in did not begin here")
        assert sessions(second) == []
        second.goto(fleet.dashboard)
        expect(second.get_by_label("Account")).to_be_visible()

    first.context.add_cookies([verifier])
    first.goto(callback)
    expect(first.locator("#identity strong")).to_have_text("a-admin@example.com")


def test_weir_login_stands_in_for_a_certificate_until_it_is_ended(open_page, fleet, tmp_path):
    user, name = User(tmp_path, f"--server={fleet.server}"), "a-admin@example.com"
    assert user.attempt("status").returncode != 0

    code, printed = log_in(open_page(), fleet, user, "a-admin")
    assert code == 0 and f"{name} is signed in" in printed
    identity = user.run("whoami")
    assert identity["name"] == name
    assert identity["grants"] == [{"role": "admin", "teams": ["a"], "sites": {}}]
    assert [own["name"] for own in user.run("status")["pipelines"]] == ["orders"]

    user.apply(copy("returns"))
    user.run("delete", "returns")
    assert user.attempt("delete", "billing").returncode != 0
    entries = fleet.admin.run("audit", "returns")["entries"]
    assert [(own["who"], own["action"], own["team"], own["outcome"]) for own in entries] == [
        (name, "apply", "a", "done"),
        (name, "delete", "a", "done"),
    ]
    assert user.run("audit", "returns")["entries"] == entries

    fleet.admin.run("token", "revoke", name)
    refused = user.attempt("status")
    assert refused.returncode != 0 and "run `weir login`" in refused.stderr

    assert log_in(open_page(), fleet, user, "a-admin")[0] == 0
    assert user.run("whoami")["name"] == name
    assert user.run("logout") == {"signed_out": True}
    assert user.attempt("status").returncode != 0
    assert name not in [own["name"] for own in fleet.admin.run("token", "list")["tokens"]]


def test_weir_login_says_why_it_is_refused(page, fleet, tmp_path):
    code, printed = log_in(page, fleet, User(tmp_path, f"--server={fleet.server}"), "outsider")
    assert code != 0 and "is in no group that has a role here" in printed
