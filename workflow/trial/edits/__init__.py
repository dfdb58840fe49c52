"""Copies of a graph that are edited to answer one question of a trial. None is ever published."""
