"""The rules of `graphlog check`. Importing a module here declares its rules."""

from graphlog.analysis.rules import attribution, passes
from graphlog.analysis.rules.base import NODE_RULES, RULES, Rule, Subject

__all__ = ["NODE_RULES", "RULES", "Rule", "Subject", "attribution", "passes"]
