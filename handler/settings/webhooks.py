from handler.settings.kinds import SettingsGroup


class WebhookSettings(SettingsGroup):
    """Where terminations are announced."""
