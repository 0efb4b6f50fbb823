"""The report in a browser. The live page shares its view, so every model is checked here."""

import re
import subprocess
import sys

import numpy as np
import pytest
from playwright.sync_api import expect

from orthostream.estimator import Estimator, fit
from orthostream.result import Recent
from orthostream.result.page import render
from tests.dashboard.browser import cut_labels, serious_violations
from tests.dashboard.samples import made_up_report

TWO_ARMS = {"outcomes": ["y"], "treatment": "arm", "control": "A", "arms": ["A", "B"]}


@pytest.fixture
def show(page, tmp_path):
    def open_report(report):
        page.goto("about:blank")
        (tmp_path / "report.html").write_text(report, encoding="utf-8")
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())
        page.locator(".plot canvas").first.wait_for()
        assert [url for url in requests if not url.startswith("data:")] == [page.url]
        assert not re.search(r"NaN|undefined|null|\[object|false", page.locator("main").inner_text())

    return open_report


def confounded_table(n=4_000):
    rng = np.random.default_rng(0)
    w, v = rng.normal(size=(2, n))
    d = rng.random(n) < 0.5 + 0.25 * np.tanh(w)
    offer = rng.random(n) < 0.5
    took = offer & (rng.random(n) < 0.8)
    dose = w + offer + rng.normal(size=n)
    return {
        "w": w,
        "v": v,
        "d": d.astype(int),
        "offer": offer.astype(int),
        "took": took.astype(int),
        "dose": dose,
        "y": (2 + v) * d + w + rng.normal(size=n),
        "pain": w - 2 * dose + rng.normal(size=n),
        "skill": w + 2 * took + rng.normal(size=n),
        "visits": rng.poisson(3 * 2.0**d),
        "cured": (rng.random(n) < 1 / (1 + np.exp(w - np.log(2) * dose))).astype(int),
    }


# The true effect is 2 in each, in size or as a ratio.
SENTENCES = [
    ("ate", "y", "d", {}, "d = 1 raises y by #, compared with d = 0."),
    ("att", "y", "d", {}, "Among those who got d = 1, it raises y by #."),
    ("cate", "y", "d", {"modifiers": ["v"]}, "On average, d = 1 raises y by #, compared with d = 0."),
    ("ato", "y", "d", {}, "Among those who could have had either arm, d = 1 raises y by #."),
    ("shift", "pain", "dose", {"by": 1}, "Moving dose by 1.0 lowers pain by #."),
    ("relative_risk", "visits", "d", {}, "d = 1 multiplies visits by #, compared with d = 0."),
    ("plm", "pain", "dose", {}, "One more unit of dose lowers pain by #."),
    ("logistic_plm", "cured", "dose", {}, "One more unit of dose multiplies the odds of cured by #."),
    ("iv", "pain", "dose", {"instrument": "offer"}, "One more unit of dose lowers pain by #."),
    ("late", "skill", "took", {"instrument": "offer"}, "Among those moved by offer, took raises skill by #."),
    ("average_derivative", "pain", "dose", {}, "One more unit of dose lowers pain by #."),
    ("robust_regression", "pain", ["dose", "w"], {}, "One more unit of dose goes with # less pain."),
]


@pytest.mark.parametrize(("model", "outcome", "treatment", "more", "sentence"), SENTENCES)
def test_every_model_leads_with_its_effect_in_words(page, show, model, outcome, treatment, more, sentence):
    adjustment = {} if model == "robust_regression" else {"covariates": ["w"], "learner": "linear"}
    fields = {"model": model, "outcomes": [outcome], "treatment": treatment, **adjustment, **more}
    stream = Estimator(**fields)
    stream.update(confounded_table())
    show(render(model, stream.spec, stream.estimate(), stream.diagnostics(), stream.history()))
    words = page.locator(".words").text_content()
    said = re.search(r"(\d\.\d+)".join(map(re.escape, sentence.split("#"))), words)
    assert said, words
    assert float(said[1]) == pytest.approx(2, abs=0.3)
    assert ("×" in page.locator(".chart strong").first.inner_text()) == ("multiplies" in sentence)
    if model == "ate":
        expect(page.locator(".figure.faint")).to_contain_text(
            f"{stream.estimate().effects[0].unadjusted:.2f}"
        )
        low, high = stream.diagnostics().effects[0].confounders[0].bounds
        bounds = page.locator(".panel").filter(has_text="Hidden confounders")
        expect(bounds).to_contain_text(f"w{low:+.2f} to {high:+.2f}")


def test_with_three_arms_the_most_promising_leads_and_so_does_each_average(page, show):
    rng = np.random.default_rng(0)
    arm, age = rng.choice(list("ABC"), 1_500), rng.integers(18, 71, 1_500)
    clicks, spend = rng.normal([5 + 0.1 * (arm == "C"), (arm == "B") * (age - 24) / 10 - (arm == "C")])
    test = {"treatment": "arm", "control": "A", "allocation": dict.fromkeys("ABC", 1 / 3)}

    def words(**fields):
        stream = Estimator(**test, **fields)
        stream.update({"arm": arm, "age": age, "clicks": clicks, "spend": spend})
        show(render("three", stream.spec, stream.estimate(), stream.diagnostics(), stream.history()))
        return expect(page.locator(".conclusion"))

    words(outcomes=["clicks"]).to_contain_text(
        re.compile(r"promising arm is C.About [\d,]{3,6} more.*C on clicks")
    )
    averages = r"On average, B raises spend by (1\.9|2\.0).*with age.*On average, C lowers spend by"
    words(model="cate", outcomes=["spend"], modifiers=["age"]).to_contain_text(re.compile(averages))
    expect(page.locator(".charts")).not_to_contain_text("intercept")
    expect(page.locator(".chart .title").first).to_have_text("B on spend · age, the change for each unit")


def test_who_benefits_shows_the_fifths_the_policy_and_what_matters(page, show):
    stream = Estimator(
        model="uplift", outcomes=["y"], treatment="d", covariates=["w", "v"], cost=2, learner="linear"
    )
    stream.update(confounded_table())
    show(render("uplift", stream.spec, stream.estimate(), stream.diagnostics(), stream.history()))
    expect(page.locator(".words")).to_contain_text("It differs between people, mostly by v.")
    rows = page.locator(".targeting tbody tr:not(.group)")
    expect(rows).to_contain_text(
        [*(f"Fifth {k}" for k in range(1, 6)), "treating nobody", "treating everyone"]
    )
    values = [float(text.replace("−", "-")) for text in rows.locator(".value").all_inner_texts()]
    # The effect is 2 + v, so these are the means of a normal's fifths, and of its positive part.
    assert values == pytest.approx([0.6, 1.47, 2, 2.53, 3.4, 0.4, 0.4], abs=0.4)
    expect(page.locator(".importance li").first).to_contain_text("v")
    assert serious_violations(page) == []


def test_a_quantile_is_named_and_a_small_lift_keeps_its_digits(page, show):
    rng = np.random.default_rng(0)
    new = rng.integers(0, 2, 2_000)
    outcomes = ["uptime", {"name": "slow", "column": "ms", "quantile": 0.95, "role": "secondary"}]
    stream = Estimator(outcomes=outcomes, treatment="new", allocation={"0": 0.5, "1": 0.5})
    stream.update(
        {"new": new, "uptime": rng.normal(99.9 + 0.021 * new, 0.005), "ms": rng.normal(200, 10, 2_000)}
    )
    show(render("uptime", stream.spec, stream.estimate(), stream.diagnostics(), stream.history()))
    expect(page.locator(".words")).to_contain_text(
        "Ship new = 1.Against new = 0, it raises uptime by 0.021%."
    )
    expect(page.locator(".figure strong")).to_contain_text("+0.021")
    expect(page.locator(".chart .title").last).to_have_text("new = 1 on p95 of slow")
    expect(page.locator(".effects tbody").last).to_contain_text(re.compile(r"slowp95 · secondary.*from 21\d"))


def test_the_widest_stream_with_the_longest_labels_fits_a_phone(page, show):
    arms = [f"arm {k} ".ljust(256, "W") for k in range(20)]
    outcomes = [f"outcome {k} ".ljust(256, "W") for k in range(50)]
    page.set_viewport_size({"width": 360, "height": 700})
    show(
        made_up_report(
            {"outcomes": outcomes, "treatment": "arm", "control": arms[0], "arms": arms}, [50, 900]
        )
    )
    assert cut_labels(page) == []
    page.get_by_label("Outcome", exact=True).first.select_option(outcomes[-1])
    expect(page.locator(".effects .group").first).to_have_text(outcomes[-1])
    page.locator(".timeline .more").click()
    titles = page.locator(".chart .title").all_text_contents()
    assert sorted(titles) == sorted(f"{arm} on {outcomes[-1]}" for arm in arms[1:])
    while (more := page.locator(".effects + .more")).count():
        more.press("Enter")
        expect(page.locator(".effects tr:focus")).to_have_count(1)
    assert page.locator(".effects .bar").count() == 19 * 50


def test_a_phone_shows_every_column_and_both_menus_name_what_is_shown(page, show):
    rng = np.random.default_rng(0)
    outcomes = [f"checkout_completion_rate_on_day_{day}" for day in range(7)]
    arms = [f"recommendation_model_with_new_ranking_v{version}" for version in range(2)]
    table = {"arm": rng.choice(arms, 2_400), "size": rng.choice([2, 10, 1], 2_400)}
    table |= {name: rng.normal(5, 1, 2_400) for name in outcomes}
    stream = Estimator(
        outcomes=outcomes,
        treatment="arm",
        control=arms[0],
        allocation=dict.fromkeys(arms, 0.5),
        segments=["size"],
    )
    stream.update(table)
    result = stream.estimate()
    result.effects[0].recent = Recent(1_000, 0.25, None)
    page.set_viewport_size({"width": 390, "height": 800})
    show(render("wide", stream.spec, result, stream.diagnostics(), stream.history()))
    assert (cut_labels(page), serious_violations(page)) == ([], [])
    for title in ("Lift", "Mean", "Recent", "Corrected p"):
        expect(page.locator(f"td[data-label='{title}']").first).to_be_visible()
    expect(page.locator(".effects").last.locator("th[scope=row] bdi")).to_have_text(["1", "2", "10"])

    menus = page.get_by_label("Outcome", exact=True)
    for turn, chosen in enumerate([1, 2, 3, 1]):
        menus.nth(turn % 2).select_option(outcomes[chosen])
        assert [menu.input_value() for menu in menus.all()] == [outcomes[chosen]] * 2
        expect(page.locator(".chart .title")).to_contain_text(outcomes[chosen])


def blue_height(page, column):
    """The share of the chart's height that the band or line covers, this far across the canvas."""
    return page.evaluate(
        """(column) => {
            const canvas = document.querySelector(".plot canvas");
            const right = document.querySelector(".u-over").offsetWidth * column;
            const x = Math.round(document.querySelector(".u-over").offsetLeft + right);
            const { data } = canvas.getContext("2d").getImageData(x, 0, 1, canvas.height);
            return data.filter((red, i) => i % 4 === 0 && data[i + 2] > red + 60).length / canvas.height;
        }""",
        column,
    )


@pytest.mark.parametrize(("sizes", "column"), [([20_000], 0.5), ([1, 2, 5, 50, 5_000, 20_000], 0.98)])
def test_the_latest_interval_is_plain_to_see_after_wild_ones_or_alone(page, show, sizes, column):
    show(made_up_report(TWO_ARMS, sizes))
    assert 0.2 < blue_height(page, column) < 0.8


def test_each_tick_of_an_axis_is_labelled_with_its_own_value(page, site):
    page.goto(site.url)
    labels = page.evaluate(
        """async () => {
            const { tickLabels } = await import("/static/view/scales.js");
            return [0.025, 0.5, 2.5, 25].map((step) => tickLabels([-step, 0, step, 2 * step], false).join(" "));
        }"""
    )
    assert labels == ["−0.025 0 0.025 0.050", "−0.5 0 0.5 1.0", "−2.5 0 2.5 5.0", "−25 0 25 50"]


def test_labels_stay_text(page, show):
    label = "</script><img src=x onerror=alert(1)><!--"
    show(made_up_report(TWO_ARMS | {"arms": ["A", label]}, [20_000], name=f"</title>{label}"))
    expect(page).to_have_title(f"</title>{label} · Orthostream")
    expect(page.locator(".headline")).to_contain_text(label)
    assert page.locator("img").count() == 0


def test_writing_a_report_does_not_import_the_web_framework():
    check = "import sys, orthostream.result.page; sys.exit('fastapi' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_a_notebook_shows_the_report_of_a_result_and_of_a_stream(page):
    spec = {"outcomes": ["y"], "treatment": "d", "covariates": ["w"]}
    estimator = Estimator(**spec)
    estimator.update(confounded_table())
    for shown, charts in ((fit(confounded_table(), **spec), 0), (estimator, 1)):
        page.set_content(shown._repr_html_())
        report = page.frame_locator("iframe")
        expect(report.locator("main")).to_contain_text("d = 1 raises y by")
        expect(report.locator(".plot canvas")).to_have_count(charts)
