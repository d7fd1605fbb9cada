"""Labels go out to Label Studio or ELAN, and come back the same."""

import json
from xml.etree import ElementTree

import pympi
import pytest

import video_opd
from video_opd import load_samples
from video_opd.data.samples import Sample
from video_opd.data.writers import exports
from video_opd.grounding.spans import Span


def events(samples):
    """Return (file, query, start, end, labeller, confidence) of each span, in its video's time."""
    listed = []
    for sample in samples:
        clip_start = sample.clip.start if sample.clip else 0
        for span in sample.spans:
            start, end = span.shifted(clip_start)
            listed.append(
                (sample.path.name, sample.query, start, end, sample.labelled_by, sample.confidence)
            )
    return sorted(listed)


@pytest.fixture(scope="module")
def labelled(footage, tmp_path_factory):
    """Return the files in which a model's labels for two videos are written, in three formats."""
    folder = tmp_path_factory.mktemp("labelled")
    reports = {}
    for suffix in ("jsonl", "eaf", "json"):
        out = folder / suffix / f"a.{suffix}"
        reports[suffix] = video_opd.label(footage.model, out, videos=footage.videos)

    return {
        "own": reports["jsonl"]["out"],
        "elan": folder / "eaf",  # which has a file for each video
        "label studio": reports["json"]["out"],
        "setup": reports["json"]["setup"],
    }


@pytest.mark.parametrize("exported", ["elan", "label studio"])
def test_each_format_holds_the_same_events(exported, labelled):
    expected = events(load_samples(labelled["own"]))

    assert len(expected) >= 7
    assert events(load_samples(labelled[exported])) == expected


def test_an_elan_tier_is_named_for_the_model(labelled):
    document = pympi.Eaf(labelled["elan"] / "a-b.eaf")

    assert len(document.get_annotation_data_for_tier("model:searcher #1")) >= 3


def test_label_studios_setup_offers_every_query(labelled):
    setup = ElementTree.parse(labelled["setup"])
    offered = {element.get("value") for element in setup.iter("Label")}

    samples = load_samples(labelled["own"])
    assert offered >= {sample.query for sample in samples}


@pytest.fixture
def overlapping(tmp_path):
    """Return a model's labels at 2-6 s, 6-8 s and, in a clip, 3-5 s. The names need escaping."""
    video = tmp_path / "a 100%.mp4"
    video.touch()

    common = {"path": video, "labelled_by": "model:m", "confidence": 0.25}
    return [
        Sample("a", '<b> & "x"', (Span(2, 6), Span(6, 8)), **common),
        Sample("a", "y", (Span(1, 3),), clip=Span(2, 9), **common),
    ]


@pytest.fixture
def elan_file(overlapping, tmp_path):
    out = tmp_path / "a.eaf"
    texts = exports.elan(overlapping, {overlapping[0].path: out})
    out.write_text(texts[out])
    return out


def test_elan_gives_the_labels_back(elan_file, overlapping):
    assert events(load_samples(elan_file)) == events(overlapping)


def test_in_elan_an_overlap_gets_a_second_tier(elan_file):
    assert "model:m #2" in pympi.Eaf(elan_file).tiers


def test_in_elan_a_label_whose_confidence_was_emptied_is_a_persons(elan_file):
    elan_file.write_text(elan_file.read_text().replace(">0.25<", "><", 1))

    assert [sample.by_model for sample in load_samples(elan_file)] == [False, True, True]


def test_in_label_studio_an_annotation_takes_the_predictions_place(overlapping, tmp_path):
    out = tmp_path / "a.json"
    (task,) = json.loads(exports.label_studio(overlapping, out)[out])

    # A person accepts the third region alone.
    accepted = task["predictions"][0]["result"][2:]
    task["annotations"] = [{"result": accepted}]
    out.write_text(json.dumps([task]))

    assert events(load_samples(out)) == [("a 100%.mp4", "y", 3, 5, "", None)]
