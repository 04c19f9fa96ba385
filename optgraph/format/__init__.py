"""What the compiler and the runtime share: the spec, the contract, the plan and the artifact."""
