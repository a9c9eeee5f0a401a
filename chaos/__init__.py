"""Breaks a running server on purpose and checks, from outside, that it kept its promises."""
