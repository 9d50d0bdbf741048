"""Shorten embeddings, and measure how many of their nearest neighbours survive.

    python embedding_compression.py [EMBEDDINGS.npy]

Without a file, the embeddings are the hidden layer of a small network that is trained here on
1,797 handwritten digits (Alpaydin and Kaynak; UCI Machine Learning Repository). They ship with
scikit-learn.
"""

import sys

import numpy as np
from sklearn.datasets import load_digits
from sklearn.neighbors import NearestNeighbors
from sklearn.neural_network import MLPClassifier

import eigenaxis as ea


def compute_digit_embeddings():
    images, digits = load_digits(return_X_y=True)
    network = MLPClassifier(256, early_stopping=True, random_state=0).fit(images, digits)
    return np.maximum(images @ network.coefs_[0] + network.intercepts_[0], 0).astype(np.float32)


def find_neighbours(stored, queries):
    return NearestNeighbors(n_neighbors=10).fit(stored).kneighbors(queries)[1]


embeddings = np.load(sys.argv[1]) if len(sys.argv) > 1 else compute_digit_embeddings()
queries, stored = embeddings[:200], embeddings[200:]  # the fit never sees the queries
exact = find_neighbours(stored, queries)

print("variance  dimensions  true neighbours found")
for variance_ratio in (0.8, 0.9, 0.99):
    model = ea.fit(stored, variance_ratio)
    approximate = find_neighbours(model.transform(stored), model.transform(queries))
    recall = (approximate[:, :, None] == exact[:, None, :]).any(axis=2).mean()
    print(f"{variance_ratio:8.0%}  {model.n_components:3} of {model.n_features}  {recall:.1%}")
