"""Regular expressions, compiled to automata that run in linear time on the device."""
