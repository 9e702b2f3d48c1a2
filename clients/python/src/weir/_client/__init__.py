"""Synchronous clients of Weir's four services."""

from weir._client.access import Access
from weir._client.analyzer import Analyzer
from weir._client.decision_watch import DecisionWatch
from weir._client.monitor import Monitor
from weir._client.planner import Planner
from weir._client.tuner import Tuner

__all__ = ["Access", "Analyzer", "DecisionWatch", "Monitor", "Planner", "Tuner"]
