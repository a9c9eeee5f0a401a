"""Keeps engines alive and jobs moving: watches, blames, restarts, replays."""
