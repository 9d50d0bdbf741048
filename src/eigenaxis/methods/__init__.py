"""Relatives of PCA and domain-specific interfaces: PCoA, EOFs, single cells and genotypes."""
