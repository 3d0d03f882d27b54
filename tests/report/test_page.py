import base64
import pickle
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import matplotlib.pyplot as plt
import numpy as np
import pytest

import sb3_ope as ope
from sb3_ope.api.ranking import Ranking
from sb3_ope.report import page
from tests.problems import make_bandit_episodes, make_hidden_choice_dataset

MARKUP_NAME = '_<script>"$x^$\x01策'


class Page(HTMLParser):
    """What a browser would make of some HTML."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.addresses, self.parts = [], [], []
        self.feed(html)
        self.text = " ".join("".join(self.parts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "srcset", "href")]

    def handle_data(self, data):
        self.parts.append(data)


def rank_policies(policies, *arguments, **options):
    tables = {name: ope.TabularPolicy([row]) for name, row in policies.items()}
    return ope.compare(tables, ope.from_episodes(make_bandit_episodes() * 100), *arguments, **options)


def read_report(ranking, tmp_path):
    return Page(ranking.report(tmp_path / "out.html").read_text(encoding="utf-8"))


def test_the_page_stands_alone_and_names_stay_text(tmp_path):
    figures = plt.get_fignums()
    report = read_report(rank_policies({MARKUP_NAME: [0.9, 0.1], "poor": [0.2, 0.8]}, horizon=1), tmp_path)
    assert f"Recommended: {MARKUP_NAME} It is clearly ahead" in report.text
    assert report.text.index("Grade of evidence") < report.text.index("How good is each policy?")
    assert not {"script", "link", "iframe"} & set(report.tags)
    for expected in ("overlapping intervals", "Effective at the end", "Mean of the worst 5%", "Tree bound", "steps200"):
        assert expected in report.text
    images = [address.removeprefix("data:image/svg+xml;base64,") for address in report.addresses]
    drawn = ["".join(ElementTree.fromstring(base64.b64decode(image, validate=True)).itertext()) for image in images]
    assert any("effective sample size" in text and '_<script>"$x^$?策' in text for text in drawn)
    assert plt.get_fignums() == figures
    assert [file.name for file in tmp_path.iterdir()] == ["out.html"]


def test_the_page_names_the_directory_that_its_dataset_was_found_in(tmp_path):
    ope.from_episodes(make_bandit_episodes() * 100).save(tmp_path / "episodes")
    ranking = ope.compare({"a": ope.TabularPolicy([[0.9, 0.1]])}, tmp_path)
    assert f"read from{tmp_path / 'episodes'}" in read_report(ranking, tmp_path).text


def test_rivals_and_unjudged_policies_are_named(tmp_path):
    policies = {"a": [0.9, 0.1, 0], "b": [0.899, 0.101, 0], "unsupported": [0.7, 0, 0.3]}
    text = read_report(rank_policies(policies, "step_is", return_range=(0, 1)), tmp_path).text
    assert "Recommended: a " in text
    assert "not a clear winner" in text
    assert "b may be as good or better" in text
    assert "The dataset cannot evaluate unsupported" in text
    assert "unsupported not reliable" in text  # although return_range gave it finite ends


def test_a_dataset_that_supports_nothing_gives_no_recommendation(tmp_path):
    text = read_report(rank_policies({"a": [0.5, 0, 0.5], "b": [0, 0.5, 0.5]}), tmp_path).text
    assert "No recommendation This dataset cannot support an estimate for any policy" in text
    assert "Recommended" not in text
    assert "Estimated return" not in text


def test_policies_below_the_dataset_are_not_recommended(tmp_path):
    assert (
        "No recommendation Every policy"
        in read_report(rank_policies({"a": [0.1, 0.9], "b": [0.2, 0.8]}), tmp_path).text
    )


def test_a_model_that_the_weights_contradict_is_not_recommended(tmp_path):
    data = make_hidden_choice_dataset(0.5, 400, np.random.default_rng(0))
    ranking = ope.compare({"first": ope.TabularPolicy([[0.9, 0.1]] * 4)}, data, "model")
    biased = replace(
        ranking[0], value=0.1, low=0.05, high=0.15
    )  # as if it had missed the hidden state: the truth is 0.8
    text = read_report(Ranking([biased], ranking.inputs), tmp_path).text
    assert "No recommendation A model of the task puts first highest" in text
    assert "model, disputed" in text


def test_a_pickled_ranking_drops_its_dataset_and_still_reports(tmp_path):
    ranking = pickle.loads(pickle.dumps(rank_policies({"a": [0.9, 0.1], "b": [0.2, 0.8]})))
    text = read_report(ranking, tmp_path).text
    assert "Recommended: a " in text
    assert "does not hold its dataset" in text


@pytest.mark.parametrize(
    ("name", "message"),
    [("model.zip", "ends in .html"), ("absent/out.html", "no directory"), ("x" * 300 + ".html", "cannot be written")],
)
def test_a_bad_path_is_refused_before_the_work(name, message, tmp_path, monkeypatch):
    (tmp_path / "model.zip").write_text("weights")
    monkeypatch.setattr(page, "compile_dossier", None)
    with pytest.raises(ope.InputError, match=message):
        rank_policies({"a": [0.9, 0.1]}).report(tmp_path / name)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["weights"]


def test_a_full_disk_preserves_the_earlier_report(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "out.html").write_text("earlier")
    monkeypatch.setattr(page, "render_report", lambda *_: "new")
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(ope.InputError, match="No space left"):
        rank_policies({"a": [0.9, 0.1]}).report(tmp_path / "out.html")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_a_notebook_shows_names_as_text_and_marks_the_unreliable():
    ranking = rank_policies({MARKUP_NAME: [0.9, 0.1, 0], "wild": [0.5, 0, 0.5]})
    table, reliable, unreliable = (Page(result._repr_html_()) for result in (ranking, *ranking))
    assert f"Highest estimate: {MARKUP_NAME}" in table.text
    assert "script" not in table.tags + reliable.tags
    assert "not reliable" in unreliable.text
    assert "not reliable" not in reliable.text
    assert "lacks support" in unreliable.text
