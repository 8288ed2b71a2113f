"""What the users of other handlers rely on: their settings, their outputs, and a way across."""
