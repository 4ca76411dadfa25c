"""This project and its peers, in turn, on the same work. See `__main__`."""
