"""Matrix products, eigensolvers, SVD, random projections, pivoted QR and classical MDS."""
