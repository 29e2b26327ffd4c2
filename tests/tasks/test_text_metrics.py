"""Each metric against another implementation of it.

model_outputs.jsonl holds the greedy answers (32 tokens at most) of HuggingFaceTB/SmolLM2-135M-Instruct to model-written
prompts, with model-written references. Its `evaluate_sari` is the score of Hugging Face evaluate's `sari`.
"""

import json
import re
import subprocess
import sys
from importlib import resources
from pathlib import Path
from statistics import fmean

import pytest
import sacrebleu
import yaml
from lm_eval.api.metrics import exact_match_hf_evaluate
from lm_eval.filters.extraction import RegexFilter
from rouge_score.rouge_scorer import RougeScorer
from torchmetrics.functional.text import squad

from perdure import InputError
from perdure.metrics.text import METRICS, edit_similarity, number, text_metric, token_f1

ROWS = [json.loads(line) for line in Path(__file__).with_name("model_outputs.jsonl").read_text("utf-8").splitlines()]


def row_scores(name, rows=ROWS):
    return [text_metric(name).of_row(row["prediction"], row["references"], row["prompt"]) for row in rows]


def best_scores(score, rows=ROWS):
    return [max(score(row["prediction"], reference) for reference in row["references"]) for row in rows]


def corpus_score(name, rows):
    return text_metric(name).of_corpus([row["prediction"] for row in rows], [row["references"] for row in rows])


def test_rouge_l_equals_rouge_score_on_english():
    scorer = RougeScorer(["rougeL"], use_stemmer=False)
    english = [row for row in ROWS if row["kind"] != "german"]
    expected = best_scores(
        lambda prediction, reference: scorer.score(reference, prediction)["rougeL"].fmeasure, english
    )
    assert row_scores("rouge_l", english) == pytest.approx(expected)


def squad_f1(prediction, *references):
    target = {"id": "row", "answers": {"text": list(references)}}
    return squad({"id": "row", "prediction_text": prediction}, target)["f1"].item() / 100


def test_token_f1_equals_squads():
    assert row_scores("token_f1") == pytest.approx([squad_f1(row["prediction"], *row["references"]) for row in ROWS])
    awkward = ["", "The", "a.", "the-cat", "cat cat the dog", "«the» cat", "Theatre", "an\u0301 cat", "CAT,\ndog"]
    for prediction in awkward:
        for reference in awkward:
            assert token_f1(prediction, reference) == pytest.approx(squad_f1(prediction, reference))


def similarity_by_counting_edits(one, other):
    distances = list(range(len(other) + 1))
    for i, character in enumerate(one, 1):
        previous, distances = distances, [i]
        for j, another in enumerate(other):
            distances.append(previous[j] if character == another else 1 + min(previous[j + 1], distances[j]))
    return 1 - distances[-1] / (len(one) + len(other))


def test_edit_similarity_equals_a_count_of_insertions_and_deletions():
    assert row_scores("edit_similarity") == pytest.approx(best_scores(similarity_by_counting_edits))
    assert (edit_similarity("ab", "ac"), edit_similarity("", "a"), edit_similarity("", "")) == (0.5, 0, 1)


@pytest.fixture(scope="module")
def flexible_extract():
    """lm-eval's score of one GSM8K answer, with the settings of its own task file."""
    task = yaml.safe_load(resources.files("lm_eval").joinpath("tasks/gsm8k/gsm8k.yaml").read_text())
    (step,) = (entry["filter"][0] for entry in task["filter_list"] if entry["name"] == "flexible-extract")
    extraction = RegexFilter(step["regex_pattern"], step["group_select"])
    options = {key: task["metric_list"][0][key] for key in ("regexes_to_ignore", "ignore_case", "ignore_punctuation")}

    def score(prediction, reference):
        (extracted,) = extraction.apply([[prediction]], [{}])
        return exact_match_hf_evaluate(extracted, [reference], **options)["exact_match"]

    return score


def test_number_equals_lm_evals_flexible_extract(flexible_extract):
    sums = [row for row in ROWS if row["kind"] == "sum"]
    assert row_scores("number", sums) == best_scores(flexible_extract, sums) == [1, 0, 1, 0, 0, 0, 0, 1]


@pytest.mark.parametrize(
    ("prediction", "answer", "ours"),
    [("$18.00", "18", 1), ("5-3", "3", 1), ("5-3", "-3", 0), ("It is 18, I think...", "18", 1), ("\u22125", "5", 0),
     ("1,2,3", "123", 0)],
)  # fmt: skip
def test_where_number_differs_from_lm_eval(flexible_extract, prediction, answer, ours):
    assert number(prediction, f"#### {answer}") == ours
    assert flexible_extract(prediction, f"#### {answer}") == 1 - ours


LAST_NUMBERS = {
    "18": [
        "18",
        "18.",
        "18.00",
        "018",
        "+18",
        "$18",
        "18€",
        "18%",
        "**18**",
        "9, so 18, then",
        "No.18",
        "so...18",
        "١٨",
    ],
    "1234567.5": ["1,234,567.5", "$1,234,567.50."],
    "0.5": [".5", "$.50", "It is 0.5."],
    "3": ["5-3", "5 - 3", "5\u20133", "$5-$3", "5%-3%", "5€-3€", "(4+1)-3", "x-3", "5--3", "- 3", "1,2,3", "2/3"],
    "-3": ["-3", "x=-3", "(-3)", "is -3.", "\u22123", "\u20133", "-$3", "$-3", r"-\$3", r"\boxed{-3}", "是-3"],
    "2345": ["1,2345"],
    "0": ["-0", "0.0"],
}


@pytest.mark.parametrize(("value", "text"), [(value, text) for value, texts in LAST_NUMBERS.items() for text in texts])
def test_number_reads_the_last_number(value, text):
    assert [other for other in LAST_NUMBERS if number(text, other)] == [value]
    assert number(value, text) == 1


def test_number_is_exact_and_needs_a_number():
    assert number("12345678901234567890", "12345678901234567891") == 0
    assert number("none", "0") == number("", "0") == 0


def test_a_reference_without_a_number_must_be_matched_exactly():
    assert [number(prediction, "March") for prediction in ("March", "April", "", "3")] == [1, 0, 0, 0]


@pytest.mark.parametrize("name", ["bleu", "chrf"])
def test_bleu_and_chrf_equal_sacrebleus_command(name, tmp_path):
    # The command reads a row from each line, and as many references for every row. Repeating one changes no score.
    columns = {f"reference{i}": [(row["references"] * 3)[i] for row in ROWS] for i in range(3)}
    for file, texts in {**columns, "predictions": [row["prediction"] for row in ROWS]}.items():
        (tmp_path / file).write_text("".join(text.replace("\n", " ") + "\n" for text in texts), "utf-8")

    def command(*options):
        arguments = [sys.executable, "-m", "sacrebleu", *columns, "-i", "predictions", "-m", name, "-b", "-w", "8"]
        printed = subprocess.run([*arguments, *options], cwd=tmp_path, capture_output=True, text=True, check=True)
        return [float(score) / 100 for score in printed.stdout.split()]

    assert {len(row["references"]) for row in ROWS} == {1, 2, 3}
    assert [corpus_score(name, ROWS)] == pytest.approx(command())
    assert row_scores(name) == pytest.approx(command("--sentence-level"))
    assert corpus_score(name, ROWS) != pytest.approx(fmean(row_scores(name)), abs=0.001)


def test_a_missing_reference_is_not_an_empty_one():
    # An empty reference would be the closest in length to the short prediction, and hide its brevity.
    predictions, long = ["a b c d", "e f g h"], "a b c d w x y z a b c d"
    expected = sacrebleu.corpus_bleu(predictions, [[long, "e f g h"], [long, "e f g"]]).score / 100
    assert text_metric("bleu").of_corpus(predictions, [[long], ["e f g h", "e f g"]]) == pytest.approx(expected)
    assert expected < 0.5


def test_corpus_bleu_needs_four_tokens_but_a_rows_bleu_does_not():
    bleu = text_metric("bleu")
    assert (bleu.of_row("red fox", ["red fox"], ""), bleu.of_corpus(["red fox"], [["red fox"]])) == (1, 0)


@pytest.mark.parametrize("name", ["bleu", "chrf"])
def test_sacrebleu_prints_nothing(name, caplog, capsys, recwarn):
    rows = [{"prediction": "It looks tokenized .", "references": ["It is ."], "prompt": ""}] * 120
    row_scores(name, rows)
    corpus_score(name, rows)
    assert (caplog.records, capsys.readouterr(), recwarn.list) == ([], ("", ""), [])


def test_sari_equals_evaluates():
    assert row_scores("sari") == pytest.approx([row["evaluate_sari"] / 100 for row in ROWS], abs=1e-12)


SPECIES = "About 95 species are currently accepted ."
SIMPLER = [
    "About 95 species are currently known .",
    "About 95 species are now accepted .",
    "95 species are now accepted .",
]


@pytest.mark.parametrize(
    ("source", "prediction", "references", "percent"),
    [
        # The two examples in evaluate's documentation.
        (SPECIES, "About 95 you now get in .", SIMPLER, 26.953601953601954),
        (SPECIES, SPECIES, [SPECIES], 100),
        # What its code gives for empty texts, repeated n-grams and a copy of the source.
        ("a b c d e", "", ["a b c"], 54.722222222222214),
        ("", "a b", ["a c"], 87.5),
        ("a a a b a a", "a a b", ["a b a a", "a a c", "b"], 43.62433862433863),
        ("a b c d e", "a b c d e", ["a b x"], 49.76190476190476),
        # Deleting one of two occurrences counts as a mistake, even where the reference does the same.
        ("a a b", "a b", ["a b"], 91.66666666666666),
    ],
)
def test_sari_on_known_examples(source, prediction, references, percent):
    assert text_metric("sari").of_row(prediction, references, source) == pytest.approx(percent / 100, abs=1e-12)


@pytest.mark.parametrize("name", METRICS)
def test_scores_lie_from_0_to_1_and_the_reference_scores_1(name):
    silent = [{**row, "prediction": ""} for row in ROWS]
    assert all(0 <= score <= 1 for score in row_scores(name, ROWS + silent))
    perfect = [{**row, "prediction": row["references"][0], "references": row["references"][:1]} for row in ROWS]
    if name != "sari":
        assert set(row_scores(name, perfect)) == {1}
    if name in ("bleu", "chrf"):
        assert (corpus_score(name, silent), corpus_score(name, perfect)) == (0, 1)
    else:
        assert text_metric(name).of_corpus is None


@pytest.mark.parametrize("name", ["exact_match", "rouge_l", "token_f1", "number", "edit_similarity", "operator.eq"])
def test_a_row_scores_against_its_best_answer(name):
    assert text_metric(name).of_row("7 days", ["one week", "7 days", "168 hours"], "") == 1


def test_a_users_function_gets_the_prediction_first():
    contains = text_metric("operator.contains")
    assert (contains.of_row("a red fox", ["red"], ""), contains.of_row("red", ["a red fox"], "")) == (1, 0)


@pytest.mark.parametrize(
    ("name", "message"),
    [("blue", "bleu"), ("math.pi", "must be a function of a prediction and a reference"), ("math.nil", "math.nil")],
)
def test_a_wrong_name_is_refused(name, message):
    with pytest.raises(InputError, match=re.escape(message)):
        text_metric(name)


def test_first_character_scores_an_options_letter_before_its_explanation():
    score = text_metric("first_character").of_row
    assert [score(text, ["B\nIt floats."], "") for text in ("B", " B. Why not?", "b", "A, not B", "")] == [
        1,
        1,
        0,
        0,
        0,
    ]
