"""Each Python engine in a process of its own. They share no import but the standard library."""
