"""scikit-learn estimators that use the solvers of `eigenaxis.fit`."""
