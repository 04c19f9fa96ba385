"""An optimizer's parameter groups: their kinds, numbers and members."""
