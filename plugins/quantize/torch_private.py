"""All that this plugin uses of torch's private names."""

import torch

# In fp64, transformers' modules run under a mode that widens every fp32. A scale must stay one.
without_function_modes = torch._C.DisableTorchFunction
