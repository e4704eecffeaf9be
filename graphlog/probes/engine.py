"""What autograd tells of itself. Both answers are the calling thread's own."""

from __future__ import annotations

import torch

counter = torch._C._autograd._get_sequence_nr  # the number that the next autograd node gets
current_autograd_node = torch._C._current_autograd_node
NO_NUMBER = 2**63  # AccumulateGrad's is the largest there is
