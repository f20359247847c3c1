"""`DynamicBatcher`."""
