"""The built-in methods. Each gives a network, a loss and an actor, and takes any strategy."""
