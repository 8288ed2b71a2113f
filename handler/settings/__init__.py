from handler.settings.daemon import Settings
from handler.settings.kinds import PREFIX, SettingsError, variable
from handler.settings.loading import load_settings

__all__ = ["PREFIX", "Settings", "SettingsError", "load_settings", "variable"]
