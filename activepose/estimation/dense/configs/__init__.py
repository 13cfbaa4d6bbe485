"""The thresholds of each stage of the dense estimator."""
