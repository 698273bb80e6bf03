"""One call of a tuner: the state machine's actions, carried out for each kind of call."""
