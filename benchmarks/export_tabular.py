"""Train one pipeline on seeded data and convert it to ONNX: `export_tabular.py NAME OUT`."""

import sys

import numpy as np
import onnx
import onnxmltools
import pandas
import skl2onnx
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx.common.data_types import StringTensorType
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from benchmarks import pipeline_inputs

_ROWS = 4000


def tfidf() -> onnx.ModelProto:
    pipeline = make_pipeline(TfidfVectorizer(), LogisticRegression())
    pipeline.fit(*pipeline_inputs.labeled_passages(_ROWS, seed=1))
    # onnxruntime cannot load the default locale, en_US.UTF-8, where it is not installed.
    options = {TfidfVectorizer: {"locale": "C.UTF-8"}}
    types = [("text", StringTensorType([None, 1]))]
    return skl2onnx.to_onnx(pipeline, initial_types=types, options=options)


def one_hot() -> onnx.ModelProto:
    columns = pipeline_inputs.customers(_ROWS, seed=1)
    table = pandas.DataFrame({name: column[:, 0] for name, column in columns.items()})
    strings = [name for name, column in columns.items() if column.dtype == object]
    numbers = [name for name in columns if name not in strings]
    encoder = ColumnTransformer(
        [
            ("strings", OneHotEncoder(handle_unknown="ignore"), strings),
            ("numbers", StandardScaler(), numbers),
        ]
    )
    features, random = encoder.fit_transform(table), np.random.default_rng(0)
    labels = features @ random.standard_normal(features.shape[1]) > random.logistic(size=_ROWS)
    pipeline = make_pipeline(encoder, LogisticRegression()).fit(table, labels.astype(np.int64))
    return skl2onnx.to_onnx(pipeline, table[:1].astype(dict.fromkeys(strings, object)))


def boosted_trees() -> onnx.ModelProto:
    ((name, rows),) = pipeline_inputs.measurements(_ROWS, seed=1).items()
    random = np.random.default_rng(0)
    scores = np.sin(rows) @ random.standard_normal(rows.shape[1]) + rows[:, 0] * rows[:, 1]
    classifier = xgboost.XGBClassifier(n_jobs=1).fit(rows, scores > random.logistic(size=_ROWS))
    types = [(name, FloatTensorType([None, rows.shape[1]]))]
    return onnxmltools.convert_xgboost(classifier, initial_types=types)


def main(name: str, path: str) -> None:
    recipes = {"tfidf": tfidf, "one-hot": one_hot, "xgboost": boosted_trees}
    onnx.save(recipes[name](), path)


if __name__ == "__main__":
    main(*sys.argv[1:])
