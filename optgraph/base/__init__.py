"""What every room may use: errors, element types, files, locks and signals."""
