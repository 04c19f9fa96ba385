"""The public classes, a file each, with the ways of the class that each one follows."""
