"""From a table to findings, a biplot and a report.

The data are 13 chemical measurements of 178 wines from three cultivars (Forina et al., PARVUS;
UCI Machine Learning Repository). They ship with scikit-learn.

Writes wine-biplot.png and wine.html in the current directory.
"""

from sklearn.datasets import load_wine

import eigenaxis as ea

wines = load_wine(as_frame=True)
table = wines.data.assign(cultivar=wines.target.map({0: "first", 1: "second", 2: "third"}))

# The columns have different units, so each is scaled. The cultivar is a label: it is not fitted.
analysis = ea.analyze(table, scale=True, supplementary=["cultivar"])
print(analysis.variance.round(3), analysis.columns.loadings.round(2), sep="\n\n")

analysis.plot.biplot(color="cultivar").figure.savefig("wine-biplot.png", dpi=150)
analysis.report("wine.html")
