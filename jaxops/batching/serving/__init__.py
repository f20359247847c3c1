"""Dynamic batching of requests for a server: `DynamicBatcher`."""
