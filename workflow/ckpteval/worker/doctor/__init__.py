"""The job of `ckpteval doctor`: what it checks on the node."""
