"""The benchmark's second suite against onnxruntime and C. `make test-models` runs these."""

import numpy as np
import pytest

import emery
from benchmarks.agreement import pipeline_error
from benchmarks.cases import ALL_CASES, PIPELINE_CASES
from benchmarks.catalog import model_path
from benchmarks.pipeline_inputs import (
    blank_image,
    clicks,
    customers,
    graph,
    image,
    measurements,
    passages,
    two_frames,
)
from benchmarks.speed import TOLERANCE
from tests.support.exports import Export, assert_same_bits
from tests.support.net import assert_native, onnxruntime_session

pytestmark = pytest.mark.real_models

WITH_STRINGS = ("tfidf", "one-hot")
WITHOUT_STRINGS = {
    case.model: case for case in ALL_CASES.values() if case.model not in WITH_STRINGS
}


def odd_images():
    return [image(333, 517), image(201, 97)]


def two_images():
    return [{"images": np.concatenate([image(320, 320)["images"], image(320, 320)["images"] ** 2])}]


def odd_bags():
    """One sample, then some empty bags, then only empty ones, then long ones."""
    return [clicks(1), clicks(37, 0, 2), clicks(3, 0, 0), clicks(2, 300, 500)]


def odd_passages():
    texts = ["", "?", "a", "unheardof wordz", "The  CLASS\tof\nan object", "naïve “class” 类 Éa"]
    return [passages(1), {"text": np.array(texts, object)[:, None]}]


def odd_customers():
    unknown = np.array([["country-1"], [""], ["Côte d’Ivoire"]], object)
    return [customers(77), customers(3) | {"country": unknown}]


def odd_measurements():
    rows = measurements(333)["rows"]
    return [{"rows": rows}, {"rows": np.where(rows > 1, np.nan, rows)}]


ODD_FEEDS = {
    "ssdlite": odd_images,
    "ssdlite-crowded": odd_images,
    "faster-rcnn": odd_images,
    "rt-detr": two_images,
    "deeplab": odd_images,
    "flow-warp": lambda: [two_frames(77, 131), two_frames(2, 3)],
    "dlrm": odd_bags,
    "dlrm-dynamo": odd_bags,
    "graph-net": lambda: [graph(1, 5), graph(333, 1001), graph(7, 0)],
    "tfidf": odd_passages,
    "one-hot": odd_customers,
    "xgboost": odd_measurements,
}


def check(name, all_feeds):
    """Compare one loaded model with onnxruntime on each set of feeds, and return its outputs."""
    model, session = emery.load(model_path(name)), onnxruntime_session(model_path(name))
    all_results = [list(model.run(feeds).values()) for feeds in all_feeds]
    for feeds, results in zip(all_feeds, all_results, strict=True):
        assert pipeline_error(name, feeds, results, session.run(None, feeds)) <= TOLERANCE
    return all_results


@pytest.mark.parametrize("name", dict.fromkeys(case.model for case in PIPELINE_CASES.values()))
def test_matches_onnxruntime_at_usual_and_odd_sizes(name):
    usual = [case.feeds() for case in PIPELINE_CASES.values() if case.model == name]
    check(name, usual + ODD_FEEDS[name]())


@pytest.mark.parametrize("name", ["ssdlite", "faster-rcnn"])
def test_a_detector_finds_nothing_in_a_blank_image(name):
    photograph, blank = PIPELINE_CASES[name].feeds(), blank_image(320, 320)
    counts = [len(boxes) for boxes, _, _ in check(name, [blank, photograph, blank])]
    assert counts[0] == counts[2] == 0 < counts[1]


@pytest.mark.parametrize("name", WITHOUT_STRINGS)
def test_runs_with_no_numpy_step(name):
    assert_native(emery.load(model_path(name)))


@pytest.mark.parametrize("name", WITHOUT_STRINGS)
def test_exports_and_gives_the_same_bits_in_c(tmp_path, name):
    model, all_feeds = emery.load(model_path(name)), [WITHOUT_STRINGS[name].feeds()]
    all_feeds += ODD_FEEDS.get(name, list)()
    if ODD_FEEDS.get(name) is odd_images:
        all_feeds.append(blank_image(320, 320))
    with Export(model_path(name), tmp_path).start() as program:
        for feeds in all_feeds:
            assert_same_bits(program.run(feeds), model.run(feeds))
