"""Write operators for Weir's stream pipelines in Python. Start at `weir.operator`."""

from weir._codec import Codec
from weir._operator import Operator, operator
from weir._records import Output, Record
from weir._rejections import Reject

__all__ = ["Codec", "Operator", "Output", "Record", "Reject", "operator"]
