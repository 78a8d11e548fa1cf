import time

import pytest

from lanemeter.web import sessions
from rig import table
from web.markup import BROWSER, visit

READER, SPENDER = "reader+" + "r" * 24, "spender-" + "s" * 24


@pytest.fixture
async def team(site, monkeypatch):
    monkeypatch.setenv("READER", READER)
    monkeypatch.setenv("SPENDER", SPENDER)
    await site.serve(
        table("[[keys]]", name="spender", key_env="SPENDER"),
        table("[[keys]]", name="reader", key_env="READER", read=True),
    )
    return site


async def post_form(site, headers=None, **fields):
    return await site.send("POST", "/lanemeter/sign-in", data=fields, headers=BROWSER | (headers or {}))


def cookie_of(reply):
    return {"Cookie": reply.headers["Set-Cookie"].partition(";")[0]}


async def test_a_browser_gets_a_form_and_comes_back_to_the_view_it_asked_for(team):
    form = await visit(team, "/lanemeter/totals?since=2h", 401)
    (then,) = [attrs["value"] for _, attrs in form.elements if attrs.get("name") == "then"]
    reply = await post_form(team, key=f" {READER}\n", then=then)
    assert (reply.status, reply.headers["Location"]) == (303, "/lanemeter/totals?since=2h")
    assert {"HttpOnly", "SameSite=Lax", "Path=/lanemeter/"} < set(reply.headers["Set-Cookie"].split("; "))
    assert "r" * 24 not in str(reply.headers) and "Secure" not in reply.headers["Set-Cookie"]
    assert "Sign out" in (await visit(team, then, headers=cookie_of(reply))).text


@pytest.mark.parametrize(
    ("key", "status", "problem"),
    [(READER[:-1], 401, "not one of this proxy's access keys"), ("", 401, "not one"), (SPENDER, 403, "no read = true")],
)
async def test_a_wrong_key_is_named_as_such_and_not_shown_again(team, key, status, problem):
    reply = await post_form(team, key=key)
    page = reply.body.decode().replace("&#39;", "'")
    assert (reply.status, problem in page, "Set-Cookie" in reply.headers) == (status, True, False)
    assert "r" * 20 not in page and SPENDER not in page


async def test_the_form_leads_only_to_a_view(team):
    for then in ("https://elsewhere.invalid/", "//elsewhere.invalid", "/lanemeter/../v1/models", ""):
        assert (await post_form(team, key=READER, then=then)).headers["Location"] == "/lanemeter/"


async def test_an_outsize_form_is_refused(team):
    assert (await post_form(team, key="k" * 20_000)).status == 400


async def test_the_cookie_is_secure_behind_tls(team):
    reply = await post_form(team, {"X-Forwarded-Proto": "https"}, key=READER)
    assert "Secure" in reply.headers["Set-Cookie"]


@pytest.mark.parametrize("path", ["/lanemeter/", "/", "/lanemeter"])
async def test_a_key_in_the_address_signs_in_and_leaves_it(team, path):
    reply = await team.get(path, params={"key": READER, "lane": "judge"}, headers=BROWSER)
    assert (reply.status, reply.headers["Location"]) == (303, "/lanemeter/?lane=judge")
    await visit(team, reply.headers["Location"], headers=cookie_of(reply))
    for key in (SPENDER, "mistyped"):
        reply = await team.get(path, params={"key": key}, headers=BROWSER)
        assert (reply.headers["Location"], "Set-Cookie" in reply.headers) == ("/lanemeter/", False)


async def test_other_clients_still_send_a_key_and_get_errors_as_json(team):
    assert (await team.get("/lanemeter/", params={"key": READER})).status == 200
    assert (await team.get("/lanemeter/", headers={"X-Lanemeter-Key": READER})).status == 200
    assert (await team.get("/lanemeter/")).error["code"] == "invalid_access_key"
    assert (await team.get("/lanemeter/", params={"key": SPENDER})).status == 403


async def test_the_cookie_only_reads_the_page_and_never_reaches_a_provider(team, stand_in):
    cookie = cookie_of(await post_form(team, key=READER))
    assert (await team.call(headers=cookie)).status == 401
    for path in ("/lanemeter/cases", "/lanemeter/runs"):
        assert (await team.send("POST", path, json={"run": "r", "case": "c", "score": 1}, headers=cookie)).status == 401
    assert (await team.send("POST", "/lanemeter/", headers=cookie)).status == 405
    assert (await team.call(headers=cookie | {"X-Lanemeter-Key": SPENDER})).status == 200
    assert sessions.COOKIE not in str(stand_in.seen[0].headers)


async def test_the_cookie_works_on_another_replica_until_the_key_changes(team, monkeypatch):
    cookie = cookie_of(await post_form(team, key=READER))
    await team.add_proxy()
    await visit(team, "/lanemeter/", headers=cookie)
    monkeypatch.setenv("READER", READER + "2")
    await team.add_proxy()
    await visit(team, "/lanemeter/", 401, headers=cookie)


async def test_an_old_or_altered_cookie_is_no_good(team, monkeypatch):
    name, _, value = cookie_of(await post_form(team, key=READER))["Cookie"].partition("=")
    for altered in ("9" + value, value[:-1], "", "é.é", "x.y"):
        await visit(team, "/lanemeter/", 401, headers={"Cookie": f"{name}={altered}"})
    long_ago = time.time() - 31 * 86_400
    with monkeypatch.context() as patch:
        patch.setattr(sessions, "now_us", lambda: round(long_ago * 10**6))
        old = cookie_of(await post_form(team, key=READER))
    await visit(team, "/lanemeter/", 401, headers=old)


async def test_signing_out_ends_that_cookie_on_every_replica_and_no_other(team):
    cookie, other = [cookie_of(await post_form(team, key=READER)) for _ in range(2)]
    first = team.url
    await team.add_proxy()
    for _ in range(2):
        reply = await team.send("POST", "/lanemeter/sign-out", headers=BROWSER | cookie)
        assert reply.status == 303 and "Max-Age=0" in reply.headers["Set-Cookie"]
    for url in (first, team.url):
        assert (await team.get("/lanemeter/", url=url, headers=cookie)).status == 401
    await visit(team, "/lanemeter/", headers=other)
