"""Trains a predictor that stands in for the later steps of the flow model."""
