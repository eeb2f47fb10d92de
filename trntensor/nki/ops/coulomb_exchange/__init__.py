"""J and K of one density, in one pass over the integrals."""
