"""The mathematics restated in plain float64 NumPy, derivatives by hand. It shares no code with gpubp."""

import numpy as np
from scipy.special import expit, log_softmax, softmax, xlogy

SELU_SCALE, SELU_ALPHA, GELU = 1.0507009873554805, 1.6732632423543772, np.sqrt(2 / np.pi)


def _gelu_slope(z):
    t = np.tanh(GELU * (z + 0.044715 * z**3))
    return 0.5 * (1 + t) + 0.5 * z * (1 - t * t) * GELU * (1 + 3 * 0.044715 * z * z)


def _elu(z, alpha=1.0):
    return np.where(z > 0, z, alpha * np.expm1(np.minimum(z, 0)))


def _elu_slope(z, alpha=1.0):
    return np.where(z > 0, 1, alpha * np.exp(np.minimum(z, 0)))


ACTIVATIONS = {
    "identity": (lambda z: z, np.ones_like),
    "sigmoid": (expit, lambda z: expit(z) * expit(-z)),
    "tanh": (np.tanh, lambda z: 1 - np.tanh(z) ** 2),
    "relu": (lambda z: np.maximum(z, 0), lambda z: 1.0 * (z > 0)),
    "leaky_relu": (lambda z: np.maximum(z, 0.01 * z), lambda z: np.where(z > 0, 1, 0.01)),
    "elu": (_elu, _elu_slope),
    "selu": (lambda z: SELU_SCALE * _elu(z, SELU_ALPHA), lambda z: SELU_SCALE * _elu_slope(z, SELU_ALPHA)),
    "gelu": (lambda z: 0.5 * z * (1 + np.tanh(GELU * (z + 0.044715 * z**3))), _gelu_slope),
    "silu": (lambda z: z * expit(z), lambda z: expit(z) * (1 + z * expit(-z))),
    "softplus": (lambda z: np.logaddexp(0, z), expit),
    "sine": (np.sin, np.cos),
    "exp": (np.exp, np.exp),
}

# Each cost's terms, and their derivatives by a.
COSTS = {
    "quadratic": (lambda a, y: 0.5 * (a - y) ** 2, lambda a, y: a - y),
    "cross_entropy": (lambda a, y: -xlogy(y, a) - xlogy(1 - y, 1 - a), lambda a, y: (a - y) / (a * (1 - a))),
    "log_likelihood": (lambda a, y: -xlogy(y, a), lambda a, y: -y / a),
    "kl_divergence": (lambda a, y: xlogy(y, y / a), lambda a, y: -y / a),
    "hinge": (lambda a, y: np.maximum(0, 1 - y * a), lambda a, y: np.where(y * a < 1, -y, 0)),
    "absolute": (lambda a, y: abs(a - y), lambda a, y: np.sign(a - y)),
    "huber": (
        lambda a, y: np.where(abs(a - y) < 1, 0.5 * (a - y) ** 2, abs(a - y) - 0.5),
        lambda a, y: np.clip(a - y, -1, 1),
    ),
    "poisson": (lambda a, y: a - xlogy(y, a), lambda a, y: 1 - y / a),
}


class Reference:
    """A copy of a network's present parameters."""

    def __init__(self, net):
        self.weights = [w.astype(np.float64) for w in net.weights]
        self.biases = [b.astype(np.float64) for b in net.biases]
        self.hidden = [f.name for f in net.activations]
        self.output, self.cost = net.output.name, net.cost.name
        self.moments, self.t = None, 0

    def forward(self, x):
        a, z = [np.asarray(x, np.float64)], []
        for w, b, name in zip(self.weights, self.biases, [*self.hidden, self.output], strict=True):
            z.append(a[-1] @ w.T + b)
            a.append(softmax(z[-1], axis=1) if name == "softmax" else ACTIVATIONS[name][0](z[-1]))
        return a, z

    def predict(self, x):
        return self.forward(x)[0][-1]

    def gradients(self, x, y, penalty=0.0, share=None):
        """The cost, dC/dW and dC/db, where row i counts `share[i]` (1 / rows by default)."""
        a, z = self.forward(x)
        y = np.asarray(y)
        if y.ndim == 1 and a[-1].shape[1] > 1:
            y = np.eye(a[-1].shape[1])[y]
        y = y.reshape(a[-1].shape).astype(np.float64)
        y = np.where(y == 0, -1, y) if self.cost == "hinge" else y
        share = np.full(len(y), 1 / len(y)) if share is None else share
        if self.cost == "log_likelihood":
            terms, delta = -y * log_softmax(z[-1], axis=1), a[-1] * y.sum(axis=1, keepdims=True) - y
        else:
            terms, g = (f(a[-1], y) for f in COSTS[self.cost])
            if self.output == "softmax":
                delta = a[-1] * (g - (g * a[-1]).sum(axis=1, keepdims=True))
            else:
                delta = g * ACTIVATIONS[self.output][1](z[-1])
        cost = share @ terms.sum(axis=1) + penalty / 2 * sum((w * w).sum() for w in self.weights)
        delta, dw, db = delta * share[:, None], [], []
        for layer in reversed(range(len(self.weights))):
            dw.insert(0, delta.T @ a[layer] + penalty * self.weights[layer])
            db.insert(0, delta.sum(axis=0))
            if layer:
                delta = (delta @ self.weights[layer]) * ACTIVATIONS[self.hidden[layer - 1]][1](z[layer - 1])
        return cost, dw, db

    def fit(self, x, y, epochs, batch_size, optimizer, l2=0.0, sample_weight=None, clip_norm=None):
        """Unshuffled training. Returns each epoch's cost."""
        weight = np.ones(len(x)) if sample_weight is None else np.asarray(sample_weight, np.float64)
        x, y, weight = x[weight > 0], y[weight > 0], weight[weight > 0]
        costs = np.zeros(epochs)
        for epoch in range(epochs):
            for start in range(0, len(x), batch_size):
                rows = slice(start, start + batch_size)
                share = weight[rows] / (len(x[rows]) * weight.mean())
                cost, dw, db = self.gradients(x[rows], y[rows], l2 / weight.sum(), share)
                costs[epoch] += cost * len(x[rows]) / len(x)
                norm = np.sqrt(sum((g * g).sum() for g in dw + db))
                self.step(optimizer, [g * min(1, (clip_norm or np.inf) / (norm + 1e-6)) for g in dw + db])
        return costs

    def step(self, o, gradients):
        """PyTorch's documented algorithms, line by line."""
        parameters, kind = self.weights + self.biases, type(o).__name__
        self.moments = self.moments or [(np.zeros_like(p), np.zeros_like(p)) for p in parameters]
        self.t += 1
        for p, g, (m, v) in zip(parameters, gradients, self.moments, strict=True):
            if kind == "SGD":
                m[:] = o.momentum * m + g
                p -= o.lr * (g + o.momentum * m if o.nesterov else m)
            elif kind == "RMSprop":
                v[:] = o.alpha * v + (1 - o.alpha) * g * g
                m[:] = o.momentum * m + g / (np.sqrt(v) + o.eps)
                p -= o.lr * m
            else:
                p *= 1 - o.lr * getattr(o, "weight_decay", 0)
                m[:] = o.betas[0] * m + (1 - o.betas[0]) * g
                v[:] = o.betas[1] * v + (1 - o.betas[1]) * g * g
                p -= o.lr * (m / (1 - o.betas[0] ** self.t)) / (np.sqrt(v / (1 - o.betas[1] ** self.t)) + o.eps)
