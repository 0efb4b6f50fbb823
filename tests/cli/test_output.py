import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orthostream.result import Effect, Lift, Problem, Result, Verdict
from orthostream.result.headline import headline
from orthostream.result.terminal import aligned, printable
from orthostream.result.text import describe
from orthostream.spec import Outcome, Spec

SPEC = Spec.parse({"outcomes": ["y"], "treatment": "d", "control": "A", "allocation": {"A": 0.5, "B": 0.5}})


def shown(effect, interval="cs", status="ready", problems=(), verdict=None):
    result = Result(64_000, 0, 3, status, list(problems), [effect.estimate], [effect], "ate", True, verdict)
    result.headline = headline(SPEC.model_copy(update={"outcomes": [Outcome(name=effect.outcome)]}), result)
    return describe(result, interval)


SPEND = Effect(
    "spend", "B", None, 0.77, 0.146, [0.48, 1.06], [0.29, 1.25], 1e-5, Lift(1.17, [0.5, 1.8], [0.09, 2.26])
)


def test_the_verdict_leads_and_the_confidence_sequence_is_the_default_interval():
    text = shown(SPEND, verdict=Verdict("ship", "B", "Ship B.", "It raises spend."))
    assert text.startswith("Ship B.\nIt raises spend.\n")
    assert "spend B +0.770 +0.290 to +1.250 <0.0001 +117% +9% to +226%" in " ".join(text.split())
    assert "64,000 observations, 3 skipped" in text
    assert "+0.480 to +1.060" in shown(SPEND, "ci")


def test_an_unreliable_result_says_so_first_and_shows_no_made_up_figure():
    problem = Problem("poor_overlap", "Try att.", serious=True)
    text = shown(Effect("y", "1", None, reason="no overlap"), "cs", "unreliable", [problem])
    assert text.startswith("Unreliable")
    assert "y 1 - poor_overlap: Try att." in " ".join(text.split())
    assert "no overlap" in text


@pytest.mark.parametrize(
    ("estimate", "bounds", "expected"),
    [
        (7982.4, [4500.2, 11400.9], "+7,982 +4,500 to +11,401"),
        (1_000_000.0123, [1_000_000.01, 1_000_000.02], "+1,000,000.0123"),
        (3e-14, [1e-14, 5e-14], "+3.000e-14"),
        (0.0, None, "+0.00"),
    ],
)
def test_figures_keep_the_places_that_the_interval_supports(estimate, bounds, expected):
    assert expected in " ".join(shown(Effect("y", "1", None, estimate, cs=bounds)).split())


def test_labels_cannot_steer_the_terminal():
    label = "[red]B\x1b]0;title\x07\r\n\u202e"
    text = shown(Effect(label, label, None, 1.0), verdict=Verdict("ship", label, f"Ship {label}", label))
    assert text.count(r"[red]B\x1b]0;title\x07\r\n\u202e") == 4


@settings(derandomize=True, max_examples=50)
@given(st.text(st.characters(max_codepoint=0x17F)))
def test_printable_text_holds_no_control_character(text):
    assert printable(text).replace("\xa0", " ").isprintable()


def test_wide_letters_keep_columns_straight():
    assert aligned([["対照", "1"], ["a", "22"]], left=1) == ["対照   1", "a     22"]
