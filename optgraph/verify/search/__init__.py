"""Search for inputs on which two steps differ, and explain them."""
