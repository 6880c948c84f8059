"""The report, as someone sees and uses it in Chromium."""

import contextlib
import math
import re
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from browser import driven_chromium, serving
from playwright.sync_api import expect
from support import COMMAND, cli, flip

import tensorkeep as tk

SAVES, BEST = 2000, 1500
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with driven_chromium() as started:
        yield started


@pytest.fixture
def visit(browser):
    """Opens a page. Anything that it logs, such as an exception or a breach of its own policy, fails the test."""
    contexts, complaints = [], []

    def open_page(address, **options):
        contexts.append(browser.new_context(**{"viewport": {"width": 1200, "height": 2000}} | options))
        page = contexts[-1].new_page()
        page.on("pageerror", complaints.append)
        page.on("console", complaints.append)
        page.goto(address if isinstance(address, str) else address.resolve().as_uri())
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not complaints


def val_loss(save):
    return 0.3 + 10 / save - 0.001 * (save == BEST) + 3e-6 * max(save - BEST, 0) * 2


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    """2,000 saves, most of them pruned, and a log of 100,000 rows."""
    folder = tmp_path_factory.mktemp("long") / "run"
    with tk.Run(folder, metric="val_loss", keep_last=2, keep_best=3, keep_every=20_000) as run:
        for save in range(1, SAVES + 1):
            run.save(50 * save, {"w": np.float32([save])}, {"val_loss": val_loss(save), "elbo": -1.3e5 - save})
    losses = {step: 1 + 1000 / (step + 100) for step in range(1, 100_001)} | {61_234: 1.09}
    losses |= dict.fromkeys(range(30_000, 32_000), math.nan)
    rows = "".join(f"{step},{loss},{step * 1e-9}\n" for step, loss in losses.items())
    (folder / "metrics.csv").write_text("step,loss,lr\n" + rows)
    cli("report", folder, "-o", folder.parent / "page.html")
    return folder.parent / "page.html"


def chart(page, title):
    found = page.locator("figure", has=page.get_by_text(title, exact=True))
    found.scroll_into_view_if_needed()
    expect(found.locator(".line").first).to_be_attached()
    return found


def points_of(figure):
    path = figure.locator(".line").first.get_attribute("d")
    return np.array(re.findall(r"[ML]([-\d.]+),([-\d.]+)", path), float)


def numbers(figure, axis):
    return [float(label.replace(",", "")) for label in figure.locator(f"text.{axis}").all_text_contents()]


def drag(page, figure, start, end):
    box = figure.locator(".area").bounding_box()
    page.mouse.move(box["x"] + start * box["width"], box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + end * box["width"], box["y"] + 100, steps=3)
    page.mouse.up()


def test_the_late_curve_of_a_long_run_can_be_read(visit, long_run):
    figure = chart(visit(long_run), "val_loss")
    points = points_of(figure)
    assert np.ptp(points[len(points) // 2 :, 1]) > 20
    assert [figure.locator(f".mark.{mark} > *").count() > 0 for mark in ("best", "kept", "pruned")] == [True] * 3
    figure.locator(".mark.best circle").hover(force=True)
    expect(figure.locator(".tip")).to_contain_text(re.compile(rf"step 75,000{val_loss(BEST):.7g}.*: best"))
    figure.get_by_label("Show outliers").click()
    assert max(numbers(figure, "y")) == 10
    figure.get_by_label("Log scale").click()
    assert numbers(figure, "y") == [0.5, 1, 2, 5, 10]


def test_zooming_reaches_each_of_100000_rows(visit, long_run):
    page = visit(long_run)
    figure = chart(page, "loss")
    assert "2,000 NaN or infinite" in figure.inner_text() and figure.locator(".not-finite").count() == 1
    assert figure.locator(".line").get_attribute("d").count("M") > 1
    drag(page, figure, 0.55, 0.75)
    assert 45_000 < numbers(figure, "x")[0] < 61_234 < numbers(figure, "x")[-1] < 80_000
    assert numbers(chart(page, "lr"), "x")[0] > 45_000
    figure.get_by_label("Show outliers").click()
    area = figure.locator(".area")
    spike = re.findall(r"M([\d.]+),([\d.]+)V", figure.locator(".spread").get_attribute("d"))
    x, y = min(np.array(spike, float), key=lambda point: point[1])
    area.hover(position={"x": x, "y": y})
    expect(figure.locator(".tip")).to_have_text("step 61,2341.09")
    for key in ["+"] * 12 + ["ArrowRight"]:
        area.press(key)
    expect(figure.locator(".tip")).to_contain_text("step 61,235")
    assert np.ptp(numbers(figure, "x")) < 10
    area.press("Home")
    expect(figure.locator(".tip")).to_have_text(f"step 1{1 + 1000 / 101:.7g}")
    area.press("0")
    assert numbers(figure, "x")[-1] == 100_000


def test_the_keyboard_walks_the_kept_saves(visit, long_run):
    figure = chart(visit(long_run), "val_loss")
    for key, step in (("b", "75,000"), ("End", "100,000"), ("p", "99,950"), ("p", "80,000"), ("n", "99,950")):
        figure.locator(".area").press(key)
        expect(figure.locator(".tip")).to_contain_text(f"step {step}")


def test_it_fits_a_phone(visit, long_run):
    page = visit(long_run, viewport={"width": 390, "height": 800}, has_touch=True, is_mobile=True)
    for title in ("val_loss", "loss", "elbo", "lr"):
        figure = chart(page, title)
        area = figure.locator(".area").bounding_box()
        for axis in "xy":
            boxes = [label.bounding_box() for label in figure.locator(f"text.{axis}").all()]
            assert len(set(numbers(figure, axis))) == len(boxes) > 1
            assert all(area["x"] - 1 <= box["x"] <= area["x"] + area["width"] - box["width"] + 1 for box in boxes)
        figure.locator(".area").tap()
        tip = figure.locator(".tip").bounding_box()
        assert 0 <= tip["x"] <= 390 - tip["width"]
    assert all(-132_100 < value < -130_000 + 1 for value in numbers(chart(page, "elbo"), "y"))
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_names_stay_text_and_nothing_is_loaded(visit):
    hostile = "</td></script><script>document.title='owned'</script><img src=x><!--"
    with tk.Run("run", metric="loss", keep_last=3) as run:
        for step, loss in enumerate([3, 2, 0.5, 1, 1.5, 1.2], 1):
            state = {"model": {"fast.weight": np.float32([step]), f"{hostile}.weight": np.float32([100 + step])}}
            run.save(step, state, {"loss": loss, hostile: step})
    flip(f"{run.latest().path}/rank-00000.model.safetensors", -3)
    cli("report", "run", "-o", "site/index.html")
    with serving("site") as (url, requests):
        page = visit(url)
        figure = chart(page, hostile)
    assert requests == ["/"] and page.title() == "run" and page.locator("img").count() == 0
    assert [figure.locator(f".mark.{mark} circle").count() for mark in ("best", "kept", "damaged")] == [1, 2, 1]
    assert page.locator('[data-name="layers"] td.left').all_text_contents() == ["fast", hostile]


def test_runs_are_drawn_together_and_can_be_hidden(visit):
    for name, losses in {"low": [3, 1, 2], "wild": [4, 5, math.nan]}.items():
        with tk.Run(f"sweep/{name}", metric="loss") as run:
            for step, loss in enumerate(losses, 1):
                run.save(step, {"w": np.float32([step])}, {"loss": loss})
    cli("report", "sweep", "-o", "page.html")
    page = visit(Path("page.html"))
    figure = chart(page, "loss")
    expect(page.locator("#above .alert")).to_have_text(re.compile("wild: .*NaN since step 3"))
    assert figure.locator(".line").count() == 2 and figure.locator(".divergence").count() == 1
    figure.locator(".area").press("Home")
    expect(figure.locator(".tip")).to_contain_text(re.compile("3 low.*4 wild"))
    page.get_by_label("wild").uncheck()
    assert figure.locator(".line").count() == 1 and max(numbers(figure, "y")) == 3


@contextlib.contextmanager
def watching():
    command = [COMMAND, "report", "run", "-o", "site/index.html", "--watch"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("is_served", [False, True])
def test_a_live_page_follows_a_trainer_that_prunes(visit, is_served):
    def train(steps):
        for step in steps:
            run.save(step, {"w": np.float32([step])}, {"loss": 1 / step})
        run.wait()

    with watching() as watcher, serving("site") as (url, _), tk.Run("run", metric="loss", keep_last=30) as run:
        page = visit(url if is_served else Path("site/index.html"), viewport={"width": 900, "height": 600})
        expect(page.locator("#above")).to_contain_text("no save yet")
        train(range(1, 41))
        expect(page.locator(".tiles")).to_contain_text("30 kept, 10 pruned")
        figure = chart(page, "loss")
        drag(page, figure, 0.3, 0.6)
        figure.get_by_label("Log scale").click()
        zoomed = numbers(figure, "x")
        saves = page.locator('[data-name="saves"]')
        saves.evaluate("table => table.scrollTop = 120")
        top = figure.bounding_box()["y"]

        train(range(41, 141))
        expect(page.locator(".tiles")).to_contain_text("30 kept, 110 pruned")
        expect(page.locator("#age")).to_contain_text("Live")
        assert numbers(figure, "x") == zoomed and figure.bounding_box()["y"] == top and page.evaluate("scrollY") > 0
        assert saves.evaluate("table => table.scrollTop") == 120 and page.locator(".alert").count() == 0
        page.reload()
        assert numbers(chart(page, "loss"), "x") == zoomed
        expect(figure.get_by_label("Log scale")).to_have_attribute("aria-pressed", "true")

        watcher.kill()
        page.clock.set_fixed_time(time.time() + 600)
        expect(page.locator("#age.alert")).to_contain_text("Not updated for 10 min")
        assert page.title() == "(stale) run"


def test_a_watch_outlives_a_fault_and_says_when_it_has_ended(visit):
    Path("run").mkdir()
    tk.save({"w": np.float32([1])}, "run/G_1.npz")
    tk.save({"w": np.float32([2])}, "run/G_2.npz")
    with watching():
        page = visit(Path("site/index.html"))
        for step in (1, 2):
            tk.save({"w": np.float32([step])}, f"run/D_{step}.npz")
        expect(page.locator("#above .alert")).to_contain_text("several series")
        for step in (1, 2):
            Path(f"run/D_{step}.npz").unlink()
        expect(page.locator(".alert")).to_have_count(0)
    cli("report", "run", "-o", "site/index.html", "--watch", "--timeout", "0.1s", "--force")
    expect(page.locator("#age")).to_contain_text("does not update itself")
