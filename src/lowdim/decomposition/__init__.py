"""Estimators that reduce the dimension by a linear map."""
