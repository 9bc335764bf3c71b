"""Capture, replay, their checks, and size planning. Nothing here depends on Dynamo or on a device."""
