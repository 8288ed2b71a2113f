"""aws-node-termination-handler's webhook, with the common part of Go templates and Sprig."""

from handler.compat.templates.syntax import TemplateError

__all__ = ["TemplateError"]
