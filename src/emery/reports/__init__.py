"""Profiles and graphs as files for people: a page, a trace and a drawing."""
