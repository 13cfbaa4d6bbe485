"""The page, in Chromium."""

import pytest

TOKEN = "token-for-these-tests"
MARKUP_NAME = "<b onmouseover=alert(1)>part.png"

pytestmark = pytest.mark.slow


def test_page_logs_in_uploads_and_follows_other_clients(start_server, launch_browser, served_model, input_files):
    server = start_server(token=TOKEN)
    urls = []
    script_errors = []
    with launch_browser() as browser:
        page = browser.new_page(viewport={"width": 400, "height": 720})
        page.set_default_timeout(120_000)
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", script_errors.append)
        page.goto(server.url)
        for token, expected_text in [("wrong", "The token is wrong."), (TOKEN, "Parts: bracket")]:
            page.get_by_label("Token").fill(token)
            page.get_by_role("button", name="Connect").click()
            page.get_by_text(expected_text).wait_for()

        page.get_by_label("Camera file").set_input_files(input_files.camera)
        for content, selector in [(b"not an image", "#error"), (input_files.images[0].read_bytes(), "figure img")]:
            upload = {"name": MARKUP_NAME, "mimeType": "image/png", "buffer": content}
            page.get_by_label("Images").set_input_files(upload)
            page.get_by_role("button", name="Estimate poses").click()
            page.wait_for_selector(selector)
            assert MARKUP_NAME in page.inner_text("main")
            assert page.locator("b, h1 img").count() == 0
        assert page.inner_text("h1") == served_model.name
        assert page.locator("figure img").evaluate("image => image.decode().then(() => image.naturalWidth)") == 320
        assert page.is_hidden("#error")

        result = server.client.estimate_poses(input_files.images[1], input_files.camera)["groups"][0]
        page.get_by_text("1.png", exact=True).wait_for()
        instance = result["instances"][0]
        cells = page.locator("tbody tr").first.locator("td").all_inner_texts()
        assert cells[:3] == ["1", "bracket", instance["verdict"]]
        expected_millimeters = [1000 * row[3] for row in instance["camera_from_part"][0][:3]]
        assert list(map(float, cells[4:7])) == pytest.approx(expected_millimeters, abs=0.051)
        assert float(page.locator("dd").last.inner_text()[:-3]) == pytest.approx(1000 * result["seconds"], abs=0.051)
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
    assert all(url.startswith((f"{server.url}/", "data:")) and TOKEN not in url for url in urls)
    assert not script_errors
