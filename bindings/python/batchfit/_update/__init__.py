"""The optimizer's update, and what guards it."""
