"""`duplex-train`: trains a turn predictor and a flow predictor. Nothing that serves imports it."""
