"""Users' arrays as views of the same memory, and the devices that they are on."""
