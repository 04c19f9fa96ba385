"""The averages that stand alone, and what they share with a state's."""
