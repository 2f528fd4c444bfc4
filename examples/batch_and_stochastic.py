"""Batch against stochastic ascent of a logistic likelihood, for the same passes over the rows.

The data are 569 breast tumours (Wisconsin diagnostic data, as scikit-learn ships it).
"""

import warnings

import matplotlib.pyplot as plt
from sklearn.datasets import load_breast_cancer

import jaxgrad as jg

tumours = load_breast_cancer(as_frame=True)
X = tumours.data[["mean radius", "mean texture"]]
X = (X - X.mean()) / X.std()  # Textbook ascent needs columns of one scale.
y = tumours.target_names[tumours.target]

# Thirty passes are too few for batch ascent, which would say so.
warnings.simplefilter("ignore", jg.ConvergenceWarning)
shared = {"learning_rate": 0.3, "max_iter": 30}
models = {
    "batch: 1 step a pass": jg.LogisticRegression(solver="gd", **shared),
    "stochastic: 36 steps a pass": jg.LogisticRegression(
        solver="sgd", batch_size=16, random_state=0, **shared
    ),
}
for name, model in models.items():
    model.fit(X, y)
    print(f"{name:28} mean log-likelihood {model.log_likelihoods_[-1]:.4f}")

_, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
jg.plot.convergence(models, ax=left).set_xlabel("passes over the rows")
jg.plot.decision_boundary(model, X, y, ax=right).set_title("the stochastic fit, in standard units")
plt.show()
