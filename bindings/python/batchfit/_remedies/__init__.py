"""Ways to need less memory that leave the result as it is. The state machine chooses among them."""
