"""What all front ends share: admission, the engine's life cycle and the worker pools."""
