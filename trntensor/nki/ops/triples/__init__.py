"""The kernel that forms a three-index sum of products, and reduces it under its six permutations."""
