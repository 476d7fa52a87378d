import json

import pyarrow.csv
from playwright.sync_api import expect

from harness.server import Server
from tests.e2e.browser import console_page, sign_in
from tests.helpers import QUICK
from training.synthetic import shop

MARKUP = "<img src=x onerror=alert(1)>"
expect.set_options(timeout=120_000)


def test_from_upload_to_rollback(tmp_path):
    table = shop().sample(4000)[0].rename_columns({"device": MARKUP})
    pyarrow.csv.write_csv(table, tmp_path / "log.csv")
    with Server(tmp_path / "store", job_worker=True) as server, console_page(server) as page:
        problems, hosts = [], set()
        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        page.on("request", lambda request: hosts.add(request.url.split("/")[2]))
        sign_in(page, "wrong")
        expect(page.get_by_role("alert")).to_have_text("That token was refused.")
        sign_in(page)
        expect(page.locator("#status")).to_have_text("Not ready")

        page.get_by_label("Click log").set_input_files(tmp_path / "log.csv")
        page.get_by_label("Settings as JSON").fill(json.dumps({"model": "fm", "fit": QUICK}))
        page.get_by_role("button", name="Upload and retrain").click()
        expect(page.locator("#job-table")).to_contain_text("v1 is live")
        page.get_by_label("Go live").uncheck()
        page.get_by_role("button", name="Upload and retrain").click()
        expect(page.locator("#job-table")).to_contain_text("it brings nothing new")
        page.get_by_role("button", name="Accept").click()
        page.get_by_role("dialog").get_by_role("button", name="Accept").click()
        expect(page.locator("#job-table")).to_contain_text("v2 is published and held")
        expect(page.locator("#version-table")).to_contain_text("against v1")

        page.get_by_role("button", name="Activate v2").focus()
        page.wait_for_timeout(2000)  # The focus must outlast a refresh.
        page.keyboard.press("Enter")
        expect(page.get_by_role("dialog")).to_contain_text("Activate v2?")
        page.keyboard.press("Enter")
        expect(page.get_by_role("status")).to_have_text("v2 is active.")

        page.get_by_role("button", name="Canary v1").click()
        page.get_by_role("button", name="Start").click()
        expect(page.locator("#version-table")).to_contain_text("canary 5%")
        page.get_by_role("button", name="Stop canary v1").click()
        expect(page.get_by_role("status")).to_have_text("The canary has stopped.")

        page.get_by_label(MARKUP).fill(f"<b>{MARKUP}</b>")
        page.get_by_role("button", name="Score", exact=True).click()
        record = server.client.get("/schema").json()["example"]["records"][0] | {MARKUP: "unseen"}
        expect(page.locator(".probability")).to_have_text(f"{server.scores([record])[0]:.2%}")
        expect(page.locator("#explanation")).to_contain_text(f"<b>{MARKUP}</b>")
        page.get_by_role("button", name="Report v2").click()
        expect(page.frame_locator("iframe").get_by_role("cell", name=MARKUP)).to_be_visible()
        page.keyboard.press("Escape")

        page.get_by_role("button", name="Roll back to v1").click()
        page.get_by_role("dialog").get_by_role("button", name="Roll back").click()
        expect(page.get_by_role("status")).to_have_text("v1 is active.")
        assert server.predict([record])["version"] == "v1"
        assert page.locator("img, b").count() == 0

        server.admin.put("/endpoints/search").raise_for_status()
        page.get_by_label("Endpoint").select_option("search")
        expect(page.locator("#status")).to_have_text("Not ready")
        page.get_by_label("Endpoint").select_option("ctr")
        expect(page.locator("#status")).to_have_text("Serving")
        assert (problems, hosts) == ([], {f"127.0.0.1:{server.port}"})
