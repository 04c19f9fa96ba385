"""The tensors in `optimizer.state`."""
