"""The fusion pass: which nodes of a graph become one kernel. It knows no framework."""
