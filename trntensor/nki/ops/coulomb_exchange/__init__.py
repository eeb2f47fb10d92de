"""J and K of one density, in one pass over the integrals; or else the half-transform that they share."""
