"""A jaxpr as a dataflow graph, and the tools that patterns use to walk it."""
