"""The rules of `graphlog check`. Importing a module here declares its rules."""

from graphlog.analysis.check.rules import attribution, caches, passes, rewrites
from graphlog.analysis.check.rules.base import NODE_RULES, RULES, Rule, Subject

__all__ = ["NODE_RULES", "RULES", "Rule", "Subject", "attribution", "caches", "passes", "rewrites"]
