from handler.settings.kinds import SettingsGroup


class TrafficSettings(SettingsGroup):
    """Successors, load balancers, volumes and capacity."""
