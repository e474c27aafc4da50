"""Static graphs: tracing a module, running its graph, and storing it."""
