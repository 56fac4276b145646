"""The intermediate representation: the graph that formats are read into and passes rewrite."""
