"""Labels go out to a tool, and come back."""

import json
from xml.etree import ElementTree

import pympi
import pytest

from video_opd import label, load_samples
from video_opd.data.samples import Sample
from video_opd.grounding.spans import Span
from video_opd.labelling import exports


def moments(samples):
    return sorted(
        (
            s.path.name,
            s.query,
            *span.shifted(s.clip.start if s.clip else 0),
            s.labelled_by,
            s.confidence,
        )
        for s in samples
        for span in s.spans
    )


def test_each_kind_holds_the_same_moments(footage, tmp_path):
    written = {
        kind: label(footage.model, tmp_path / kind / f"a.{kind}", videos=footage.videos)
        for kind in ("jsonl", "eaf", "json")
    }
    right = moments(load_samples(written["jsonl"]["out"]))
    assert (
        len(right) >= 7
        and moments(load_samples(tmp_path / "eaf"))
        == moments(load_samples(written["json"]["out"]))
        == right
    )
    assert (
        len(
            pympi.Eaf(tmp_path / "eaf" / "a-b.eaf").get_annotation_data_for_tier(
                "model:searcher #1"
            )
        )
        >= 3
    )
    offered = {
        each.get("value") for each in ElementTree.parse(written["json"]["setup"]).iter("Label")
    }
    assert offered == {query for _, query, *_ in right}


@pytest.fixture
def overlapping(tmp_path):
    (video := tmp_path / "a 100%.mp4").touch()
    made = {"path": video, "labelled_by": "model:m", "confidence": 0.25}
    return [
        Sample("a", '<b> & "x"', (Span(2, 6), Span(6, 8)), **made),
        Sample("a", "y", (Span(1, 3),), Span(2, 9), **made),
    ]


def test_in_elan_overlaps_get_tiers_and_a_label_without_its_confidence_is_a_persons(
    overlapping, tmp_path
):
    (text,) = exports.elan(overlapping, {overlapping[0].path: (out := tmp_path / "a.eaf")}).values()
    out.write_text(text)
    assert (
        moments(load_samples(out)) == moments(overlapping) and "model:m #2" in pympi.Eaf(out).tiers
    )
    out.write_text(text.replace(">0.25<", "><", 1))
    assert [sample.by_model for sample in load_samples(out)] == [False, True, True]


def test_in_label_studio_an_annotation_takes_the_predictions_place(overlapping, tmp_path):
    (task,) = json.loads(exports.label_studio(overlapping, out := tmp_path / "a.json")[out])
    out.write_text(
        json.dumps([task | {"annotations": [{"result": task["predictions"][0]["result"][2:]}]}])
    )
    assert moments(load_samples(out)) == [("a 100%.mp4", "y", 3, 5, "", None)]
