"""The estimators, listed under the data set that each is fitted to."""

import inspect
from pathlib import Path

import lightgbm
import xgboost
from sklearn import (
    calibration,
    cluster,
    compose,
    cross_decomposition,
    decomposition,
    discriminant_analysis,
    ensemble,
    feature_extraction,
    feature_selection,
    gaussian_process,
    impute,
    linear_model,
    mixture,
    multiclass,
    multioutput,
    naive_bayes,
    neighbors,
    neural_network,
    preprocessing,
    random_projection,
    svm,
    tree,
)
from sklearn.feature_extraction import text
from sklearn.gaussian_process import kernels
from sklearn.pipeline import Pipeline, make_union
from sklearn.pipeline import make_pipeline as pipe

from tests.zoo.case import Case, exclusion
from tests.zoo.estimators.datasets import CLASSES, DATASETS, FEATURES

# The exporter clones each estimator, so rows can share these.
LOGISTIC, RIDGE = linear_model.LogisticRegression(), linear_model.Ridge()
SCALER, BAYES = preprocessing.StandardScaler(), naive_bayes.GaussianNB()
ONE_HOT = preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False)
CLASSIFIERS = [("a", LOGISTIC), ("b", BAYES), ("c", tree.DecisionTreeClassifier(max_depth=3))]
REGRESSORS = [("a", RIDGE), ("b", svm.SVR()), ("c", tree.DecisionTreeRegressor(max_depth=3))]
XGBOOST = {"n_estimators": 8, "n_jobs": 1}
LIGHTGBM = {**XGBOOST, "verbose": -1}

TABLE = {
    "iris": [BAYES, LOGISTIC, pipe(SCALER, decomposition.PCA(3), svm.SVC())],
    "classes": [
        BAYES,
        naive_bayes.BernoulliNB(),
        discriminant_analysis.LinearDiscriminantAnalysis(),
        discriminant_analysis.QuadraticDiscriminantAnalysis(),
        neighbors.KNeighborsClassifier(),
        neighbors.KNeighborsClassifier(weights="distance", metric="manhattan"),
        neighbors.RadiusNeighborsClassifier(4.0),
        linear_model.RidgeClassifier(),
        linear_model.SGDClassifier(loss="modified_huber"),
        svm.LinearSVC(),
        svm.NuSVC(kernel="poly"),
        neural_network.MLPClassifier((16, FEATURES)),
        ensemble.AdaBoostClassifier(n_estimators=4),
        ensemble.BaggingClassifier(BAYES, 3, max_features=4),
        ensemble.GradientBoostingClassifier(n_estimators=6),
        ensemble.VotingClassifier(CLASSIFIERS, voting="soft", flatten_transform=False),
        ensemble.VotingClassifier(CLASSIFIERS, flatten_transform=False),
        ensemble.StackingClassifier(CLASSIFIERS, passthrough=True),
        calibration.CalibratedClassifierCV(svm.LinearSVC(), cv=2),
        calibration.CalibratedClassifierCV(BAYES, method="isotonic", cv=2),
        multiclass.OneVsRestClassifier(LOGISTIC),
        multiclass.OneVsOneClassifier(svm.LinearSVC()),
        mixture.GaussianMixture(CLASSES),
        mixture.GaussianMixture(FEATURES, covariance_type="tied"),
        mixture.GaussianMixture(CLASSES, covariance_type="diag"),
        mixture.GaussianMixture(CLASSES, covariance_type="spherical"),
        mixture.BayesianGaussianMixture(n_components=CLASSES),
        cluster.KMeans(CLASSES),
        cluster.MiniBatchKMeans(FEATURES),
        ensemble.IsolationForest(n_estimators=3),
        neighbors.LocalOutlierFactor(novelty=True),
        svm.OneClassSVM(),
        decomposition.PCA(whiten=True),
        decomposition.IncrementalPCA(CLASSES),
        decomposition.KernelPCA(CLASSES, kernel="rbf"),
        decomposition.TruncatedSVD(CLASSES),
        neighbors.NeighborhoodComponentsAnalysis(CLASSES),
        neighbors.KNeighborsTransformer(),
        random_projection.GaussianRandomProjection(4),
        preprocessing.PolynomialFeatures(3),
        preprocessing.PowerTransformer(),
        preprocessing.QuantileTransformer(n_quantiles=20),
        preprocessing.KBinsDiscretizer(3, encode="onehot-dense"),
        pipe(preprocessing.Binarizer(), preprocessing.Normalizer("l1")),
        pipe(make_union(decomposition.PCA(2), feature_selection.SelectKBest(k=2)), LOGISTIC),
    ],
    "binary": [
        BAYES,
        LOGISTIC,
        linear_model.SGDClassifier(loss="log_loss"),
        svm.SVC(probability=True),
        neural_network.MLPClassifier((8,), activation="tanh"),
        gaussian_process.GaussianProcessClassifier(),
        ensemble.GradientBoostingClassifier(n_estimators=6),
        calibration.CalibratedClassifierCV(ensemble.RandomForestClassifier(4), cv=2),
        lightgbm.LGBMClassifier(**LIGHTGBM),
    ],
    "named": [
        BAYES,
        neighbors.KNeighborsClassifier(),
        svm.SVC(probability=True),
        neural_network.MLPClassifier((8,), activation="logistic"),
        tree.DecisionTreeClassifier(),
        ensemble.ExtraTreesClassifier(7, max_depth=4),
    ],
    "multilabel": [neural_network.MLPClassifier((8,)), multiclass.OneVsRestClassifier(LOGISTIC)],
    "values": [
        linear_model.ElasticNet(0.1),
        linear_model.BayesianRidge(),
        linear_model.PoissonRegressor(),
        svm.SVR(),
        svm.LinearSVR(),
        neighbors.KNeighborsRegressor(weights="distance"),
        neural_network.MLPRegressor(hidden_layer_sizes=(FEATURES, FEATURES)),
        gaussian_process.GaussianProcessRegressor(kernels.RBF(), alpha=0.1),
        gaussian_process.GaussianProcessRegressor(kernels.Matern(), alpha=0.1),
        ensemble.AdaBoostRegressor(n_estimators=5),
        ensemble.BaggingRegressor(n_estimators=3),
        ensemble.GradientBoostingRegressor(n_estimators=6),
        ensemble.VotingRegressor(REGRESSORS),
        ensemble.StackingRegressor(REGRESSORS),
    ],
    "targets": [
        RIDGE,
        cross_decomposition.PLSRegression(CLASSES),
        neighbors.KNeighborsRegressor(CLASSES),
        ensemble.RandomForestRegressor(5),
        multioutput.MultiOutputRegressor(svm.SVR()),
    ],
    "doubles": [
        pipe(SCALER, RIDGE),
        gaussian_process.GaussianProcessRegressor(kernels.RationalQuadratic(), alpha=1e-3),
        mixture.GaussianMixture(CLASSES),
    ],
    "unscaled": [
        BAYES,
        SCALER,
        preprocessing.RobustScaler(),
        preprocessing.MaxAbsScaler(),
        preprocessing.Normalizer(),
        mixture.GaussianMixture(CLASSES, covariance_type="diag"),
        discriminant_analysis.QuadraticDiscriminantAnalysis(tol=0),
        ensemble.RandomForestClassifier(10),
        pipe(SCALER, neighbors.KNeighborsClassifier()),
        pipe(preprocessing.MinMaxScaler(clip=True), neural_network.MLPClassifier((8,))),
        xgboost.XGBClassifier(**XGBOOST),
    ],
    "unscaled-values": [
        RIDGE,
        cross_decomposition.PLSRegression(CLASSES),
        lightgbm.LGBMRegressor(**LIGHTGBM),
    ],
    "offset": [
        BAYES,
        SCALER,
        preprocessing.MinMaxScaler(),
        decomposition.PCA(whiten=True),
        neighbors.KNeighborsClassifier(),
        pipe(preprocessing.RobustScaler(), LOGISTIC),
    ],
    "gaps": [
        impute.KNNImputer(),
        pipe(impute.SimpleImputer(strategy="median"), SCALER, LOGISTIC),
        ensemble.HistGradientBoostingClassifier(max_iter=5),
        xgboost.XGBClassifier(**XGBOOST),
        lightgbm.LGBMClassifier(**LIGHTGBM),
    ],
    "gaps-values": [
        pipe(impute.KNNImputer(n_neighbors=CLASSES), RIDGE),
        ensemble.HistGradientBoostingRegressor(max_iter=5),
        xgboost.XGBRegressor(**XGBOOST),
    ],
    "counts": [
        naive_bayes.MultinomialNB(),
        naive_bayes.ComplementNB(),
        text.TfidfTransformer(),
    ],
    "integers": [naive_bayes.CategoricalNB(), pipe(ONE_HOT, LOGISTIC)],
    "words": [
        ONE_HOT,
        preprocessing.OrdinalEncoder(),
        feature_extraction.FeatureHasher(16, input_type="string"),
    ],
    "documents": [
        text.CountVectorizer(analyzer="char", ngram_range=(1, 2)),
        pipe(text.CountVectorizer(), naive_bayes.MultinomialNB()),
        pipe(text.TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True), LOGISTIC),
        pipe(text.TfidfVectorizer(stop_words=["the"]), decomposition.TruncatedSVD(CLASSES)),
    ],
    "frame": [
        pipe(
            compose.make_column_transformer(
                (pipe(impute.SimpleImputer(), SCALER), ["age", "income"]),
                (ONE_HOT, ["colour"]),
                (ONE_HOT, ["children"]),
            ),
            LOGISTIC,
        )
    ],
}

# A regular expression for case names, and why those cannot be exported.
EXCLUDED = {
    "RadiusNeighbors": "skl2onnx gathers at index -1, which ONNX Runtime refuses",
    "KMeans/.*fixed": "skl2onnx gives Gemm a bias of the wrong shape",
    "GaussianProcessClassifier": "skl2onnx writes com.microsoft.Solve, which no runtime has",
}

_SOURCES = tuple(Path(__file__).with_name(f"{name}.py") for name in ("table", "datasets", "export"))
_LIBRARIES = ("scikit-learn", "skl2onnx", "onnxmltools", "lightgbm", "onnxruntime")


def _name(estimator):
    """Such as "StandardScaler+SVC-poly": the classes, and the choices that are not defaults."""
    if isinstance(estimator, Pipeline):
        return "+".join(_name(step) for _, step in estimator.steps)
    defaults = inspect.signature(type(estimator)).parameters
    choices = [
        type(value).__name__ if isinstance(value, kernels.Kernel) else value
        for key, value in estimator.get_params(deep=False).items()
        if isinstance(value, str | kernels.Kernel)
        and key in defaults
        and value != defaults[key].default
    ]
    return "-".join([type(estimator).__name__, *choices])


def cases():
    """Each estimator with a free batch size, and with each of those sizes fixed."""
    for dataset, estimators in TABLE.items():
        # A batch as large as another axis lets a constant be read along the wrong one.
        features = DATASETS[dataset].x.shape[1:]
        batches = tuple(sorted({1, CLASSES, *features, 150}))
        variants = {"free": batches} | {f"fixed{batch}": (batch,) for batch in batches}
        for index, estimator in enumerate(estimators):
            for variant, sizes in variants.items():
                name = f"sklearn/{_name(estimator)}/{dataset}-{variant}"
                why = exclusion(name, EXCLUDED)
                arguments = (dataset, index, sizes)
                yield Case(name, f"{__package__}.export", arguments, _SOURCES, _LIBRARIES, why)
