"""From a spec to an artifact: the step's graph, its plan and its machine code."""
