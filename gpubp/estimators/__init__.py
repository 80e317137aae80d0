"""scikit-learn's MLP estimators, on `Network`. Importing this imports scikit-learn."""

from gpubp.estimators.classifier import MLPClassifier
from gpubp.estimators.regressor import MLPRegressor

__all__ = ["MLPClassifier", "MLPRegressor"]
