"""The optimizer that minimizes an `Objective` with edge minibatches and negative sampling."""
