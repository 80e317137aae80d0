"""scikit-learn's MLP, with its input checks off."""

from typing import Any

import numpy as np
import sklearn
from sklearn.neural_network import MLPClassifier, MLPRegressor

import gpubp
from bench.peers.contestant import Batches, Contestant, UnsupportedError
from bench.workloads import Problem
from gpubp_kernels.backend import HostArray

_ACTIVATIONS = {"identity": "identity", "sigmoid": "logistic", "tanh": "tanh", "relu": "relu"}


class _GivenOrder(np.random.RandomState):
    """A generator whose shuffle is the order that it was given."""

    order: HostArray | None = None

    def shuffle(self, x: Any) -> None:
        if self.order is not None:
            x[:] = self.order


class Sklearn(Contestant):
    def __init__(self, problem: Problem, device: str) -> None:
        super().__init__(problem)
        workload, optimizer = self.workload, self.workload.optimizer
        if isinstance(optimizer, gpubp.SGD):
            solver = {"solver": "sgd", "momentum": optimizer.momentum, "nesterovs_momentum": optimizer.nesterov}
        elif type(optimizer) is gpubp.Adam:
            solver = {"solver": "adam"}
        else:
            raise UnsupportedError
        classes = workload.cost in ("log_likelihood", "kl_divergence")
        if workload.activation not in _ACTIVATIONS or not (classes or workload.cost == "quadratic"):
            raise UnsupportedError
        # For regression it reports the mean over outputs, but descends their sum as we do.
        self.cost_factor = 1 if classes else workload.layers[-1]
        self.random = _GivenOrder(0)
        self.model = (MLPClassifier if classes else MLPRegressor)(
            hidden_layer_sizes=workload.layers[1:-1],
            activation=_ACTIVATIONS[workload.activation],
            alpha=0,
            batch_size=1,
            learning_rate_init=optimizer.lr,
            random_state=self.random,
            **solver,
        )
        # Only a first step makes the attributes that take the weights. That step's moments are then dropped.
        self.model.partial_fit(
            problem.x[:1], problem.y[:1], **{"classes": range(workload.layers[-1])} if classes else {}
        )
        del self.model._optimizer
        self.model.batch_size = workload.batch
        self.model.coefs_ = [w.T.copy() for w in problem.weights]
        self.model.intercepts_ = [b.copy() for b in problem.biases]

    def _fit(self, x: HostArray, y: HostArray) -> float:
        with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
            return float(self.model.partial_fit(x, y).loss_) * self.cost_factor

    def train(self, epochs: int) -> None:
        for order in self.coming(epochs):
            self.random.order = order.ravel()
            self.costs.append(self._fit(self.x, self.y))

    def stream(self, batches: Batches) -> None:
        self.costs.append(sum(self._fit(x, y) for x, y in batches) / len(batches))

    def predict(self, x: Any) -> Any:
        with sklearn.config_context(assume_finite=True):
            return self.model.predict_proba(x)

    def evaluate(self, x: Any, y: Any) -> list[Any]:
        a = self.predict(x)
        return [-np.log(a[np.arange(len(y)), y]).mean(), (a.argmax(axis=1) == y).mean()]
