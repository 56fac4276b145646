"""The ai.onnx.ml domain: scikit-learn models converted by skl2onnx, and synthetic trees."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from skl2onnx import to_onnx
from skl2onnx.common.data_types import DictionaryType, FloatTensorType, StringTensorType
from sklearn import (
    cluster,
    compose,
    datasets,
    decomposition,
    ensemble,
    feature_extraction,
    impute,
    linear_model,
    naive_bayes,
    neighbors,
    neural_network,
    preprocessing,
    svm,
    tree,
)
from sklearn.pipeline import make_pipeline

import emery
from tests.support.net import (
    Net,
    assert_matches_onnxruntime,
    assert_native,
    checker,
    compare_node,
    floats,
)
from tests.support.trees import random_trees

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:::sklearn")

SAMPLES, CLASSES = datasets.make_classification(
    300, 8, n_informative=5, n_classes=3, random_state=0
)
SAMPLES = SAMPLES.astype(np.float32)
NAMES = np.array(["ash", "elm", "oak"])[CLASSES]
TARGETS = {"two": CLASSES % 2, "three": NAMES}

CLASSIFIERS = {
    "logistic": lambda: make_pipeline(
        preprocessing.Normalizer(), linear_model.LogisticRegression()
    ),
    "forest": lambda: ensemble.RandomForestClassifier(19, random_state=0),
    "boosting": lambda: ensemble.GradientBoostingClassifier(n_estimators=9, random_state=0),
    "tree": lambda: make_pipeline(
        decomposition.PCA(4), tree.DecisionTreeClassifier(random_state=0)
    ),
    "ada": lambda: ensemble.AdaBoostClassifier(n_estimators=4, random_state=0),
    "svc": lambda: svm.SVC(probability=True, random_state=0),
    "svc margins": lambda: make_pipeline(preprocessing.StandardScaler(), svm.SVC(kernel="poly")),
    "linear svc": lambda: svm.LinearSVC(),
    "bayes": lambda: make_pipeline(preprocessing.Binarizer(), naive_bayes.BernoulliNB()),
    "neighbors": neighbors.KNeighborsClassifier,
    "perceptron": lambda: neural_network.MLPClassifier((9,), max_iter=20, random_state=0),
}
OTHERS = {
    "ridge": lambda: make_pipeline(preprocessing.PolynomialFeatures(), linear_model.Ridge()),
    "forest": lambda: ensemble.ExtraTreesRegressor(11, random_state=0),
    "boosting": lambda: ensemble.GradientBoostingRegressor(n_estimators=20, random_state=0),
    "svr": lambda: svm.SVR(kernel="sigmoid", gamma=0.01),
    "outliers": svm.OneClassSVM,
    "clusters": lambda: cluster.KMeans(4, random_state=0),
    "bins": lambda: preprocessing.KBinsDiscretizer(3, encode="onehot-dense"),
}


def compare_estimator(estimator, targets):
    proto = to_onnx(estimator.fit(SAMPLES[:200], targets[:200]), SAMPLES[:1])
    return assert_matches_onnxruntime(proto, {"X": SAMPLES[200:]}, {"X": SAMPLES[-1:]})


@pytest.mark.parametrize("classes", TARGETS)
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_classifiers(name, classes):
    estimator = CLASSIFIERS[name]()
    model = compare_estimator(estimator, TARGETS[classes])
    assert model(SAMPLES[200:])[0].tolist() == estimator.predict(SAMPLES[200:]).tolist()


@pytest.mark.parametrize("name", OTHERS)
def test_regressors_and_transformers(name):
    model = compare_estimator(OTHERS[name](), SAMPLES[:, 0] * SAMPLES[:, 1])
    if name in ("forest", "boosting"):
        assert_native(model)


def test_a_table_with_strings_and_missing_values():
    table = np.column_stack([SAMPLES[:, :2].astype(object), NAMES[::-1]])
    table[::7, 0] = np.nan
    numbers = make_pipeline(impute.SimpleImputer(), preprocessing.RobustScaler())
    words = preprocessing.OneHotEncoder(handle_unknown="ignore")
    columns = compose.make_column_transformer((numbers, [0, 1]), (words, [2]))
    pipeline = make_pipeline(columns, linear_model.LogisticRegression()).fit(table, NAMES)
    types = [("numbers", FloatTensorType([None, 2])), ("words", StringTensorType([None, 1]))]
    table[0, 2] = "yew"
    feeds = {"numbers": table[:, :2].astype(np.float32), "words": table[:, 2:]}
    model = assert_matches_onnxruntime(to_onnx(pipeline, initial_types=types), feeds)
    assert [(item.kind, item.shape) for item in model.outputs][1] == ("sequence", None)
    assert list(model.run(feeds)["output_probability"][0]) == ["ash", "elm", "oak"]


def test_text():
    texts = ["the oak stands tall", "an elm and the oak", "Ash falls, ash grows", "the elm falls"]
    words = feature_extraction.text.TfidfVectorizer(ngram_range=(1, 3))
    pipeline = make_pipeline(words, naive_bayes.MultinomialNB()).fit(texts, [0, 0, 1, 1])
    options = {type(words): {"locale": "C"}}
    proto = to_onnx(pipeline, initial_types=[("X", StringTensorType([None]))], options=options)
    documents = [*texts, "THE oak falls", "nothing known"]
    labels, probabilities = emery.load(proto)(documents)
    assert labels.tolist() == pipeline.predict(documents).tolist()
    np.testing.assert_allclose(
        [[*row.values()] for row in probabilities], pipeline.predict_proba(documents), 1e-5
    )


def test_maps_as_inputs():
    vectorizer = feature_extraction.DictVectorizer().fit([{"a": 1.0, "b": 2.0}, {"c": 3.0}])
    kind = DictionaryType(StringTensorType([1]), FloatTensorType([1]))
    model = emery.load(to_onnx(vectorizer, initial_types=[("X", kind)]))
    assert model({"c": 5, "a": 0.5, "z": 1.0}).tolist() == [[0.5, 0, 5]]
    with pytest.raises(emery.DtypeMismatchError, match="must be a map"):
        model([1.0])
    net = Net()
    kind = helper.make_map_type_proto(TensorProto.INT64, helper.make_tensor_type_proto(1, []))
    net.inputs.append(helper.make_value_info("x", kind))
    sparse = net.ml_CastMap("x", map_form="SPARSE", max_map=4, cast_to="TO_INT64")
    assert_matches_onnxruntime(net.model(net.ml_CastMap("x"), sparse), {"x": {3: 2.5, 1: -1.0}})


@pytest.mark.parametrize("transform", ["SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"])
def test_post_transforms(transform):
    weights = {"coefficients": [1.0, 2, 0, 0, -1, 3], "intercepts": [0.5, 0, 1], "targets": 3}
    compare_node("ml_LinearRegressor", floats(4, 2), post_transform=transform, **weights)


def test_probit():
    quantiles = emery.functional.ml_linear_regressor(
        np.float32([[0.5], [0.975], [0]]), coefficients=[1], post_transform="PROBIT"
    )
    assert quantiles.ravel().tolist() == pytest.approx([0, 1.959964, -np.inf])


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("count", [1, 8, 19])
def test_the_tree_ensemble_kernel(debug_arena, aggregate, count):
    net, trees = Net(), random_trees(count)
    scores = net.ml_TreeEnsembleRegressor(
        net.input("x", ["n", 4]), aggregate_function=aggregate, **trees
    )
    x = np.random.default_rng(0).choice(np.float32([-np.inf, -1, 0, 0.5, 1, np.nan]), (200, 4))
    assert_matches_onnxruntime(net.model(scores), {"x": x})
    check = checker(net.model(scores))
    for samples in (0, 1, 63, 64, 65, 200):
        check(x[:samples])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"nodes_truenodeids": [1, 0, 5, *[0] * 4]}, emery.ModelError, "cycle"),
        ({"nodes_truenodeids": [1, 3, 9, *[0] * 4]}, emery.ModelError, "tree 0 has no node 9"),
        ({"nodes_featureids": [4] * 7}, emery.DimensionMismatchError, "features given and used"),
        ({"nodes_featureids": [-1] * 7}, emery.ModelError, "a feature"),
        ({"nodes_modes": ["BRANCH"] * 3 + ["LEAF"] * 4}, emery.ModelError, "a mode"),
        ({"target_ids": [3] * 4}, emery.ModelError, "a target"),
        ({"target_weights": [1.0]}, emery.ModelError, "differ in length"),
        ({"nodes_color": [1]}, emery.ModelError, "no attribute 'nodes_color'"),
    ],
)
def test_a_broken_tree_is_refused(change, error, message):
    net = Net()
    scores = net.ml_TreeEnsembleRegressor(net.input("x", ["n", 4]), **random_trees(1, 2) | change)
    with pytest.raises(error, match=message):
        net.load(scores)
