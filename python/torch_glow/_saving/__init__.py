"""Saves a lowered module as a ScriptModule that runs without Python, and as a lasting pickle."""
