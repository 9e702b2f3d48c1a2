"""What a revision changed, whose decision it was, and a pipeline that a user has paused."""

import re

from playwright.sync_api import expect

from harness import amend
from shops import chain, counts, fridges, start_fridges

SECRET = "hunter2"
SLOW = re.compile(r"\b(late|stuck|silent|shedding|no event)\b", re.IGNORECASE)


def changes(page, revision):
    return page.locator(f"[data-revision='{revision}'] .change")


def test_a_revision_says_what_it_changed(page, shops):
    shops.apply(counts(shops, "revised", slo={"p95": "2s"}))
    page.goto(f"{shops.dashboard}#pipeline=revised")
    expect(page.locator("#summary")).to_contain_text("revision 1")

    settings = {"slo": {"p95": "500ms"}, "cpu_limit": {"max": "800m"}, "mode": "advise"}
    pipeline = counts(shops, "revised", rate=20, **settings)
    pipeline["operators"][2]["name"] = "few"
    pipeline["streams"][1]["to"] = pipeline["streams"][2]["from"] = "few"
    pipeline["streams"][0]["buffer"] = "1MiB"
    shops.apply(pipeline)

    expect(changes(page, 2)).to_have_text(
        [
            "Added operator few (filter)",
            "Removed operator none (filter)",
            "config.rate of operator in: 10 → 20",
            "Added stream count → few",
            "Added stream few → out",
            "Removed stream count → none",
            "Removed stream none → out",
            "buffer of stream in → count: not set → 1 MiB",
            "cpu_limit.max: not set → 800m",
            re.compile("^mode: .+ → advise$"),
            "slo.p95: 2 s → 500 ms",
        ]
    )
    expect(page.locator(".revision").first).to_contain_text("runs now")
    expect(changes(page, 1)).to_have_count(0)


def test_a_revision_of_many_instances_says_what_it_changed(page, shops):
    start_fridges(shops, "colder")
    pipeline = fridges("colder")
    pipeline["operators"][1]["config"]["expression"] = "t > 5"
    pipeline["rollout"]["batch"] = 2
    shops.apply(pipeline, "--no-wait")
    page.goto(f"{shops.dashboard}#pipeline=colder")
    expect(changes(page, 2)).to_have_text(
        ["config.expression of operator warm: t > 8 → t > 5", "rollout.batch: not set → 2"]
    )


def test_what_may_be_a_secret_is_never_shown(amended_page, shops):
    page = amended_page
    start_fridges(shops, "discreet")

    # `apply` refuses some of these, but the page must not count on that.
    def config(number):
        secret = f"{SECRET}-{number}"
        return {
            "command": ["lookup", "--token", secret, f"--password={secret}", str(number)],
            "headers": {"X-Shop": secret},
            "key": f"fridge-{number}",
            "password": {"env": f"WEIR_SECRET_{number}"},
            "settings": {"db": {"api_key": secret}, "peers": [{"id": number, "token": secret}]},
            "store": f"postgres://weir:{secret}@db-{number}/shop",
            "url": f"https://hooks.test/{secret}?code={secret}",
        }

    def revise(answer):
        answer["revisions"] = [
            {
                **answer["revisions"][0],
                "number": str(number),
                "pipeline": chain("discreet", [("hook", "external", {}, config(number))]),
            }
            for number in (1, 2)
        ]

    amend(page, "GetRollout", revise)
    page.goto(f"{shops.dashboard}#pipeline=discreet")
    expect(changes(page, 2)).to_contain_text(
        [
            '["lookup","--token","…","--password=…","2"]',
            "config.headers.X-Shop of operator hook changed",
            "fridge-1 → fridge-2",
            '{"env":"WEIR_SECRET_1"} → {"env":"WEIR_SECRET_2"}',
            "config.settings.db.api_key of operator hook changed",
            '[{"id":2,"token":"…"}]',
            "postgres://…@db-2/shop",
            "config.url of operator hook changed",
        ]
    )
    assert SECRET not in page.content()


def test_a_decision_names_its_pipeline_even_beside_another(page, shops):
    for name in ("mover", "bystander"):
        shops.apply(counts(shops, name))
    shops.run("migrate", "mover/count", "--to", "lille-1")
    page.goto(f"{shops.dashboard}#pipeline=mover")
    entry = page.locator(".entry.is-move")
    expect(entry.locator(".owner")).to_have_text("mover")

    page.goto(shops.dashboard + entry.get_attribute("href").replace("mover", "bystander"))
    subject = page.locator("#decision .subject")
    expect(subject).to_have_text("About the pipeline mover")
    subject.get_by_role("link").click()
    expect(page.locator("#summary h2")).to_have_text("mover")


def pause(page, name, **more):
    """A paused pipeline may still carry the verdicts of its last intervals."""

    def change(answer):
        for status in answer.get("pipelines", []):
            if status["deployment"]["pipeline"]["name"].split("@")[0] == name:
                figures = {"late": True, "p95Seconds": 9, "objectiveSeconds": 1}
                finding = {"kind": "FINDING_KIND_SLOW_OPERATOR", "message": "it stays late"}
                status.update(paused=True, figures=figures, finding=finding, warnings=[], **more)

    amend(page, "GetStatus", change)


def test_a_paused_pipeline_is_not_late_and_says_how_to_resume(amended_page, shops):
    page = amended_page
    shops.apply(counts(shops, "resting"))
    pause(page, "resting")
    page.goto(f"{shops.dashboard}#pipeline=resting")

    expect(page.locator("#summary .badge")).to_have_text(["Paused"])
    command = f"weir resume resting --server {shops.server}"
    expect(page.locator("#summary .command")).to_have_text([command])
    # No event ever reaches its sink, which the charts would otherwise remark on.
    for card in ("#latency", "#breakdown"):
        expect(page.locator(card)).to_contain_text("The pipeline is paused.")
    expect(page.locator("#summary")).not_to_contain_text(SLOW, use_inner_text=True)
    expect(page.locator(".is-alarming")).to_have_count(0)
    page.get_by_role("button", name="Pipeline").click()
    expect(page.get_by_role("option", name="resting")).to_contain_text("Paused")


def test_paused_instances_need_no_attention_unless_they_have_a_problem(amended_page, shops):
    page = amended_page
    start_fridges(shops, "closed")
    pause(page, "closed")
    page.goto(f"{shops.dashboard}#pipeline=closed")

    badges = page.locator("#summary .title > .badge")
    expect(badges).to_have_text(["Paused"])
    expect(page.get_by_role("group", name="Paused").get_by_role("link")).to_have_count(2)
    expect(page.locator("#summary .command")).to_contain_text("weir resume closed")
    expect(page.locator("#attention")).to_be_hidden()
    expect(page.locator("main")).not_to_contain_text(SLOW, use_inner_text=True)

    pause(page, "closed", problems=["its worker has died"])
    expect(badges).to_have_text(["3 need attention", "Paused"])
    expect(page.locator("#attention .reason")).to_have_text(["its worker has died"] * 3)
