"""The logits that a training call returns: a tensor whose values are computed when, and as far as, they are used."""

from liger_dist.head.lazy import rules as rules  # which register themselves
from liger_dist.head.lazy.formula import Projected as Projected
from liger_dist.head.lazy.origin import Origin as Origin
from liger_dist.head.lazy.origin import OwnLoss as OwnLoss
from liger_dist.head.lazy.origin import Padding as Padding
from liger_dist.head.lazy.origin import Uses as Uses
from liger_dist.head.lazy.tensor import Logits as Logits
from liger_dist.head.lazy.tensor import lazy as lazy
