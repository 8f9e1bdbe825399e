"""Trains a turn predictor on recorded calls."""
