"""The mathematics of a step around the optimizer, each part written once, for one tensor."""
